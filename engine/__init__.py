"""The engines that run a stage: scheduler, KV cache accounting, model runner and sampler."""
