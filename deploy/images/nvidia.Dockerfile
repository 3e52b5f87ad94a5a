# From the repository's root:
#   docker build -f deploy/images/nvidia.Dockerfile -t polystage:nvidia .
# Torch brings its own CUDA libraries, and the container runtime brings the driver.
ARG PYTHON=3.11
ARG BASE=python:${PYTHON}-slim
FROM ${BASE}
ARG PYTHON
ARG RAY=2.61.0
ARG TORCH=2.13.0
# PyTorch's index for another CUDA. A V100 needs 12.6.
ARG TORCH_INDEX=

# Triton compiles its launchers with gcc, and KubeRay's own probes use wget.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev wget && rm -rf /var/lib/apt/lists/*
RUN python3 -m pip install --no-cache-dir ${TORCH_INDEX:+--index-url $TORCH_INDEX} torch==$TORCH
RUN --mount=type=bind,target=/source,rw cd /source && deploy/images/install.sh $PYTHON $RAY .
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=off RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL=minor
CMD ["polystage", "--help"]
