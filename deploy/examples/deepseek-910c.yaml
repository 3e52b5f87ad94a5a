# DeepSeek V3 on four Atlas 800 A3 nodes of 16 devices: two prefill replicas of a node each, and a decode replica of 32
# attention groups on the other two. The layout follows vllm-ascend's tutorial for DeepSeek V3.1.
models:
- model: deepseek-ai/DeepSeek-V3
  max_model_len: 65536
  quantization: w8a8
  speculative_config: {method: mtp, num_speculative_tokens: 1}
  stages:
    prefill:
      replicas: 2
      data_parallel_size: 2
      tensor_parallel_size: 8
      enable_expert_parallel: true
      max_num_seqs: 8
      max_num_batched_tokens: 4096
    language:
      replicas: 1
      data_parallel_size: 32
      tensor_parallel_size: 1
      enable_expert_parallel: true
      max_num_seqs: 28
      max_num_batched_tokens: 256
workers:
  ascend-910c-x16:
    vendor: ascend
    replicas: 4
    card: ascend-910c
    cards: 16
    cpu: 64
    memoryGiB: 64
    hostNetwork: true
