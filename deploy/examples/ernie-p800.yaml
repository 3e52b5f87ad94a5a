# ERNIE 4.5 in FP8 on eight Kunlun P800s. Every image needs PYTHON=3.10 and RAY=2.60.0.
# polystage plan baidu/ERNIE-4.5-300B-A47B-FP8-Paddle --fleet 8xkunlun-p800 -tp 4 -dp 2 --max-model-len 32768 --max-num-seqs 32 --helm-values FILE
models:
- model: baidu/ERNIE-4.5-300B-A47B-FP8-Paddle
  max_model_len: 32768
  stages:
    language:
      device: kunlun-p800
      dtype: bfloat16
      replicas: 2
      tensor_parallel_size: 4
      pipeline_parallel_size: 1
      enable_expert_parallel: false
      max_num_seqs: 32
workers:
  kunlun-p800-x8:
    vendor: kunlun
    replicas: 1
    card: kunlun-p800
    cards: 8
    cpu: 32
    memoryGiB: 28
rayVersion: 2.60.0
