# Speech from Spark-TTS on one NVIDIA T4.
# polystage plan SparkAudio/Spark-TTS-0.5B --fleet 1xnvidia-t4 --helm-values FILE
models:
- model: SparkAudio/Spark-TTS-0.5B
  stages:
    reference:
      device: nvidia-t4
      dtype: float32
      replicas: 1
    language:
      device: nvidia-t4
      dtype: float32
      replicas: 1
      tensor_parallel_size: 1
      pipeline_parallel_size: 1
      enable_expert_parallel: false
      max_num_seqs: 256
    codec:
      device: nvidia-t4
      dtype: float32
      replicas: 1
workers:
  nvidia-t4-x1:
    vendor: nvidia
    replicas: 1
    card: nvidia-t4
    cards: 1
    cpu: 4
    memoryGiB: 13
