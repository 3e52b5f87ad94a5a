# Speech from Drama 3 on two Ascend 910Bs, with the codec beside the second rank.
# polystage plan fishaudio/drama-3 --fleet 2xascend-910b --helm-values FILE
models:
- model: fishaudio/drama-3
  stages:
    reference:
      device: ascend-910b
      dtype: float32
      replicas: 1
    language:
      device: ascend-910b
      dtype: bfloat16
      replicas: 1
      tensor_parallel_size: 2
      pipeline_parallel_size: 1
      enable_expert_parallel: true
      max_num_seqs: 64
    codec:
      device: ascend-910b
      dtype: float32
      replicas: 1
workers:
  ascend-910b-x2:
    vendor: ascend
    replicas: 1
    card: ascend-910b
    cards: 2
    cpu: 8
    memoryGiB: 16
