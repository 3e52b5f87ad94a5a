# Video from Helios on one Ascend 910B.
# polystage plan BestWishYsh/Helios-Distilled --fleet 1xascend-910b --helm-values FILE
models:
- model: BestWishYsh/Helios-Distilled
  stages:
    text:
      device: cpu
      dtype: float32
      replicas: 1
    encoder:
      device: ascend-910b
      dtype: float32
      replicas: 1
    denoiser:
      device: ascend-910b
      dtype: bfloat16
      replicas: 1
      tensor_parallel_size: 1
      sequence_parallel_size: 1
    decoder:
      device: ascend-910b
      dtype: float32
      replicas: 1
workers:
  ascend-910b-x1:
    vendor: ascend
    replicas: 1
    card: ascend-910b
    cards: 1
    cpu: 32
    memoryGiB: 36
