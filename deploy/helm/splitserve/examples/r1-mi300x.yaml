# DeepSeek-R1 on one node of 8 MI300X. That holds one copy of the weights, so one worker does both
# jobs. The image needs ROCm's build of torch, and compose/Dockerfile has no such target.
image:
  tag: rocm
model: deepseek-ai/DeepSeek-R1
drainTimeoutSeconds: 600
secrets:
  cluster: {name: splitserve}
  apiKey: {name: splitserve}
workers:
  # NIXL's wheels are for CUDA only.
  transport: tcp
  gpu: {resource: amd.com/gpu}
  sharedMemory: 64Gi
  volumes:
    models:
      persistentVolumeClaim: {claimName: models}
    diskCache:
      persistentVolumeClaim: {claimName: kv-cache}
  diskCacheSize: 2TB
prefill:
  replicas: 0
decode:
  layout: tp=8
  resources:
    limits: {cpu: "96", memory: 1000Gi}
