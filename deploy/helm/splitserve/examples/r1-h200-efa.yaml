# DeepSeek-R1 on two nodes of 8 H200 with EFA: one prefills, and the other decodes.
# The image is compose/Dockerfile's CUDA one, with the libfabric of AWS's EFA installer added.
image:
  tag: cuda-efa
model: deepseek-ai/DeepSeek-R1
drainTimeoutSeconds: 600
targets: {ttftMs: 5000, itlMs: 60}
secrets:
  cluster: {name: splitserve}
  apiKey: {name: splitserve}
workers:
  extraArgs: [--max-model-len=65536]
  transport: rdma
  gpu: {resource: nvidia.com/gpu}
  rdma: {resource: vpc.amazonaws.com/efa, perPod: 32}
  sharedMemory: 64Gi
  volumes:
    models:
      persistentVolumeClaim: {claimName: models}
    kernels:
      persistentVolumeClaim: {claimName: kernels}
prefill:
  layout: tp=8
  resources: &resources
    limits: {cpu: "96", memory: 1000Gi, hugepages-2Mi: 5120Mi}
  tolerations: &tolerations
    - {key: nvidia.com/gpu, operator: Exists}
decode:
  layout: dp=8
  resources: *resources
  tolerations: *tolerations
podMonitor:
  enabled: true
