"""NVIDIA GPUs: CUDA and NCCL."""
