# From the repository's root, with the registry that you get Huawei's CANN images from:
#   docker build -f deploy/images/ascend.Dockerfile --build-arg REGISTRY=HOST/ -t polystage:ascend .
ARG PYTHON=3.11
# 910b, a3 or 310p
ARG CHIP=910b
ARG CANN=9.1.0
ARG REGISTRY=
ARG BASE=${REGISTRY}ascend/cann:${CANN}-${CHIP}-ubuntu22.04-py${PYTHON}
FROM ${BASE}
ARG PYTHON
ARG RAY=2.61.0
# A pair that suits CANN; see docs/ascend.md.
ARG TORCH=2.10.0
ARG TORCH_NPU=2.10.0.post4
# PyTorch's index of CPU builds. It is needed wherever the default build has CUDA, beside which torch_npu does not load.
ARG TORCH_INDEX=

# KubeRay's own probes use wget.
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/*
RUN python3 -m pip install --no-cache-dir ${TORCH_INDEX:+--index-url $TORCH_INDEX} torch==$TORCH \
    && python3 -c 'import sys, torch; sys.exit(torch.version.cuda and "This torch has CUDA. Give TORCH_INDEX.")'
RUN --mount=type=bind,target=/source,rw cd /source \
    && deploy/images/install.sh $PYTHON $RAY torch-npu==$TORCH_NPU '.[ascend]'
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=off RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL=minor
CMD ["polystage", "--help"]
