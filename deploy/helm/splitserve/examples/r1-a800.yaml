# DeepSeek-R1 on eight nodes of 8 A800 with InfiniBand: up to two prefill workers of two nodes each,
# and a decode worker of four.
image:
  tag: cuda
model: deepseek-ai/DeepSeek-R1
drainTimeoutSeconds: 600
targets: {ttftMs: 8000, itlMs: 100}
secrets:
  cluster: {name: splitserve}
  apiKey: {name: splitserve}
workers:
  extraArgs: [--max-model-len=32768]
  transport: rdma
  gpu: {resource: nvidia.com/gpu}
  rdma: {resource: rdma/ib}
  sharedMemory: 64Gi
  volumes:
    models:
      persistentVolumeClaim: {claimName: models}
    kernels:
      persistentVolumeClaim: {claimName: kernels}
prefill:
  layout: tp=8,pp=2
  podsPerWorker: 2
  resources: &resources
    limits: {cpu: "96", memory: 800Gi}
  autoscaling: {enabled: true, minReplicas: 1, maxReplicas: 2}
decode:
  layout: dp=16,tp=2
  podsPerWorker: 4
  resources: *resources
podMonitor:
  enabled: true
keda:
  prometheusUrl: http://prometheus-operated.monitoring:9090
