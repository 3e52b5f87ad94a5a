# GLM-4.6V-Flash on one Ascend 910B4.
# polystage plan zai-org/GLM-4.6V-Flash --fleet 1xascend-910b-32g --helm-values FILE
models:
- model: zai-org/GLM-4.6V-Flash
  stages:
    vision:
      device: ascend-910b-32g
      dtype: bfloat16
      replicas: 1
    language:
      device: ascend-910b-32g
      dtype: bfloat16
      replicas: 1
      tensor_parallel_size: 1
      pipeline_parallel_size: 1
      enable_expert_parallel: false
      max_num_seqs: 256
workers:
  ascend-910b-32g-x1:
    vendor: ascend
    replicas: 1
    card: ascend-910b-32g
    cards: 1
    cpu: 4
    memoryGiB: 10
