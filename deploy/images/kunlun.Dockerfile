# BASE is the vendor's image, in which python3 has torch and torch_xmlir. From the repository's root:
#   docker build -f deploy/images/kunlun.Dockerfile --build-arg BASE=IMAGE -t polystage:kunlun .
# Build the cluster's other images with the same PYTHON and RAY.
ARG BASE
FROM ${BASE}
ARG PYTHON=3.10
ARG RAY=2.60.0

# KubeRay's own probes use wget.
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/*
RUN --mount=type=bind,target=/source,rw cd /source && grep -v '^ray==' constraints-kunlun.txt > /tmp/pins.txt \
    && deploy/images/install.sh $PYTHON $RAY -c /tmp/pins.txt .
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=off RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL=minor
CMD ["polystage", "--help"]
