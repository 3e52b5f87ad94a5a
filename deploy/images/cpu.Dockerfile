# For CPU workers, and for the head of any cluster. From the repository's root:
#   docker build -f deploy/images/cpu.Dockerfile -t polystage:cpu .
ARG PYTHON=3.11
ARG BASE=python:${PYTHON}-slim
FROM ${BASE}
ARG PYTHON
ARG RAY=2.61.0
ARG TORCH=2.13.0
# PyTorch's index of CPU builds. The default build for x86 works too, but brings several GB of CUDA.
ARG TORCH_INDEX=

# KubeRay's own probes use wget.
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/*
RUN python3 -m pip install --no-cache-dir ${TORCH_INDEX:+--index-url $TORCH_INDEX} torch==$TORCH
RUN --mount=type=bind,target=/source,rw cd /source && deploy/images/install.sh $PYTHON $RAY .
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=off RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL=minor
CMD ["polystage", "--help"]
