# `polystage plan MODEL --fleet FLEET --helm-values values.yaml` writes `models` and `workers`.

# The items of a deployment file's `models`.
models: []

# A worker group for each name.
workers: {}
#  ascend-910b-x2:
#    vendor: ascend        # a key of `vendors`
#    replicas: 1           # pods
#    cards: 2              # in each
#    cpu: 8
#    memoryGiB: 16
#    card: ascend-910b     # optional from here on. This becomes the Ray label polystage/card
#    image: ...            # in place of the vendor's
#    pluginResource: ...   # in place of the vendor's
#    labels: {}            # Ray's
#    nodeSelector: {}
#    tolerations: []
#    hostNetwork: false    # HCCL and RDMA between nodes usually need it

# With an input, this is a RayJob that runs `polystage batch` and ends. Otherwise it is a RayService.
batch:
  input: ""    # such as /state/requests.jsonl
  output: ""   # such as /state/results.jsonl
  retries: 3   # each carries on from the results so far

# It must be the one in the images.
rayVersion: 2.61.0
# With None, an upgrade may change the models but not the pods. NewCluster changes both without a gap, but needs a
# second set of cards, and a state volume that two pods can mount.
upgradeStrategy: None

ingressReplicas: 2   # processes that tokenize and stream, all in one pod

# It runs the supervisor and the ingress, and no ranks.
head:
  image: polystage:cpu
  cpu: 4
  memoryGiB: 16
  nodeSelector: {}
  tolerations: []

vendors:
  cpu:
    image: polystage:cpu
  nvidia:
    image: polystage:nvidia
    pluginResource: nvidia.com/gpu
    rayResource: GPU
  kunlun:
    image: polystage:kunlun
    pluginResource: kunlunxin.com/xpu   # or baidu.com/xpu
    rayResource: GPU
  ascend:
    image: polystage:ascend
    pluginResource: huawei.com/Ascend910   # or huawei.com/Ascend310P, huawei.com/ascend-1980, huawei.com/Ascend910B3
    rayResource: NPU
    # KubeRay replaces the image's entrypoint, and runs this before Ray.
    setup: source /usr/local/Ascend/ascend-toolkit/set_env.sh
    hostPaths:
      - /usr/local/Ascend/driver/lib64
      - /usr/local/Ascend/driver/version.info
      - /usr/local/dcmi
      - /usr/local/bin/npu-smi
      - /etc/ascend_install.info
    # For a group of several pods.
    networkPaths:
      - /etc/hccn.conf

# The names of Secrets that you have made.
secrets:
  apiKey: ""     # with the key api-key. Without one, a key is generated into the Secret RELEASE-api-key
  rayToken: ""   # with the key auth_token. Without one, KubeRay generates a token
  hubToken: ""   # with the key token, for gated models
noApiKey: false   # true lets in anyone who can reach the Service
imagePullSecrets: []
allowedOrigins: []
env: {}   # for every pod

# Give the name of a claim, or one is made, which outlives the release.
volumes:
  cache:   # weights and compiled kernels, at /cache in every pod
    claim: ""
    size: 500Gi
    storageClass: ""
    accessMode: ReadWriteMany
  state:   # jobs, files and voices, at /state in the ingress's pod. Its file system needs working locks
    claim: ""
    size: 50Gi
    storageClass: ""
    accessMode: ReadWriteOnce
sharedMemoryGiB: 8   # /dev/shm, which each pod's memory is raised by

# With an address, the cluster outlives its head, and the ingress gets a pod of its own.
redis:
  address: ""   # HOST:PORT
  secret: ""    # with the key password
