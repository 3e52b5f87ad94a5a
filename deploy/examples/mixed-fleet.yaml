# Two models on two vendors. GLM's language model scales over four 910Bs, and its tower and Spark have a T4 each.
models:
- model: zai-org/GLM-4.6V-Flash
  served_model_name: glm
  stages:
    vision: {device: nvidia-t4}
    language: {device: ascend-910b, replicas: 4, min_replicas: 1}
- model: SparkAudio/Spark-TTS-0.5B
  served_model_name: spark
  device: nvidia-t4
workers:
  ascend-910b-x4: {vendor: ascend, card: ascend-910b, replicas: 1, cards: 4, cpu: 16, memoryGiB: 16}
  nvidia-t4-x2: {vendor: nvidia, card: nvidia-t4, replicas: 1, cards: 2, cpu: 8, memoryGiB: 16}
redis:
  address: redis:6379
  secret: redis
