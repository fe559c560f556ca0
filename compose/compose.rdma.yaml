# Add this file with -f, after compose.yaml.
# InfiniBand and EFA cards both appear in /dev/infiniband.
x-rdma: &rdma
  devices: [/dev/infiniband]
  cap_add: [IPC_LOCK]
  ulimits: {memlock: -1}
  environment:
    SPLITSERVE_TRANSPORT: rdma
    SPLITSERVE_UCX_DEVICES:

services:
  prefill: *rdma
  decode: *rdma
