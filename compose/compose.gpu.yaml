# Add this file with -f, after compose.yaml.
# Each worker needs a GPU for each of its ranks.
x-gpu: &gpu
  image: splitserve:cuda
  # CUDA IPC and NCCL reach other ranks' memory through these.
  ipc: host
  pid: host
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

services:
  router:
    image: splitserve:cuda
    build: {target: cuda}
  gateway:
    image: splitserve:cuda
  prefill:
    <<: *gpu
    environment:
      SPLITSERVE_DEVICES: ${PREFILL_GPUS:-0}
      SPLITSERVE_GPU_MEMORY_UTILIZATION:
  decode:
    <<: *gpu
    environment:
      SPLITSERVE_DEVICES: ${DECODE_GPUS:-1}
      SPLITSERVE_GPU_MEMORY_UTILIZATION:
