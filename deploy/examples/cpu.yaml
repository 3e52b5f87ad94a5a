# A small model on any Kubernetes cluster.
models:
- model: HuggingFaceTB/SmolLM2-135M-Instruct
  max_model_len: 2048
workers:
  cpu: {vendor: cpu, replicas: 1, cpu: 4, memoryGiB: 8}
head: {cpu: 2, memoryGiB: 6}
sharedMemoryGiB: 1
volumes:
  cache: {size: 10Gi}
