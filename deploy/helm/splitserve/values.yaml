# These values serve the demo model on CPUs. docs/kubernetes.md walks through a real deployment.

# No image is published. Build one from compose/Dockerfile, and push it to your registry.
image:
  repository: splitserve
  tag: cpu
  pullPolicy: IfNotPresent
imagePullSecrets: []

# A gateway serves the clusters of all releases in its namespace that have the same fleet.
# The default is the release's own name.
fleet: ""

# A Hugging Face name, or a folder under /models. The default is the demo model.
model: ""
revision: ""
servedModelNames: []

# A pod that is told to leave goes on with its requests for this long. Raise it for long answers.
drainTimeoutSeconds: 25
# 0 is no target.
targets:
  ttftMs: 0
  itlMs: 0
otlpTracesEndpoint: ""

# Each names a key of a Secret that exists already.
secrets:
  # The services show each other this. All releases of a fleet need the same.
  cluster: {name: "", key: secret}
  # Clients show one of these keys, which are one to a line.
  apiKey: {name: "", key: api-key}
  tenants: {name: "", key: tenants.yaml}
  hfToken: {name: "", key: hf-token}
  # This is the URL of a Redis of your own.
  redisUrl: {name: "", key: redis-url}

gateway:
  enabled: true
  replicas: 2
  serviceType: ClusterIP
  extraArgs: []
  resources:
    requests: {cpu: 250m, memory: 256Mi}
  nodeSelector: {}
  tolerations: []

# Without its cluster, a release has only the gateway.
cluster:
  enabled: true

router:
  replicas: 2
  extraArgs: []
  resources:
    requests: {cpu: 250m, memory: 512Mi}
  nodeSelector: {}
  tolerations: []

redis:
  enabled: true
  image: redis:7-alpine
  resources:
    requests: {cpu: 50m, memory: 128Mi}
  nodeSelector: {}
  tolerations: []

# These settings are for the workers of both roles.
workers:
  extraArgs: []
  env: []
  podAnnotations: {}
  # A worker may take this long to download and load its model.
  loadTimeoutSeconds: 3600
  transport: auto
  gpu:
    # With nvidia.com/gpu or amd.com/gpu here, a pod asks for one for each of its ranks.
    resource: ""
    perNode: 8
  rdma:
    # Such as rdma/ib or vpc.amazonaws.com/efa.
    resource: ""
    perPod: 1
    # IPC_LOCK has no effect for other users. Turn this off if the nodes' container runtime has no
    # limit on locked memory.
    runAsRoot: true
  sharedMemory: 1Gi
  # Each is a volume's source. It replaces an empty folder that lasts as long as the pod.
  volumes:
    models: {}
    kernels: {}
    # CPU workers on one node share their weights if this is a hostPath.
    weights: {}
    diskCache: {}
  # A size, such as 500GiB, turns the disk cache on.
  diskCacheSize: ""

prefill:
  replicas: 1
  layout: tp=1
  # A worker of more than one pod needs the LeaderWorkerSet controller.
  podsPerWorker: 1
  extraArgs: []
  resources:
    limits: {cpu: "1", memory: 2Gi}
  nodeSelector: {}
  tolerations: []
  autoscaling: {enabled: false, minReplicas: 1, maxReplicas: 4}

decode:
  replicas: 1
  layout: tp=1
  podsPerWorker: 1
  extraArgs: []
  resources:
    limits: {cpu: "1", memory: 2Gi}
  nodeSelector: {}
  tolerations: []
  autoscaling: {enabled: false, minReplicas: 1, maxReplicas: 4}

disruptionBudgets:
  enabled: true

networkPolicy:
  enabled: true
  # These peers may call the routers' gRPC API, beside the fleet's gateways.
  grpcClients: []
  # These may read the metrics ports, which take no key.
  monitoring:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

# This needs the Prometheus operator.
podMonitor:
  enabled: false
  interval: 15s
  labels: {}

# Autoscaling needs KEDA, and a Prometheus that scrapes the fleet's gateways.
keda:
  prometheusUrl: ""
