# Add this file with -f, after compose.yaml.
# A RoCE port takes its address from one of the host's interfaces, so the services share the host's
# network. They listen on loopback, unless SPLITSERVE_HOST says otherwise.
x-on-the-host: &on-the-host
  network_mode: host
  extra_hosts: [redis=127.0.0.1, router=127.0.0.1, gateway=127.0.0.1, prometheus=127.0.0.1]

x-environment: &environment
  SPLITSERVE_HOST: ${SPLITSERVE_HOST:-127.0.0.1}

x-worker: &worker
  <<: *on-the-host
  # InfiniBand, RoCE and EFA cards all appear here.
  devices: [/dev/infiniband]
  cap_add: [IPC_LOCK]
  ulimits: {memlock: -1}
  # Each worker picks a free port, so it has none that a check could name.
  healthcheck: {disable: true}
  environment:
    <<: *environment
    SPLITSERVE_GRPC_PORT: "0"
    SPLITSERVE_TRANSPORT: rdma
    SPLITSERVE_UCX_DEVICES:

services:
  redis:
    <<: *on-the-host
    command: [redis-server, --bind, 127.0.0.1, --save, ""]
  router:
    <<: *on-the-host
    ports: !reset []
    environment: *environment
  gateway:
    <<: *on-the-host
    ports: !reset []
    environment: *environment
  prefill: *worker
  decode: *worker
  prometheus:
    <<: *on-the-host
    command: [--config.file=/etc/prometheus/prometheus.yml, "--web.listen-address=127.0.0.1:9090"]
  grafana:
    <<: *on-the-host
    ports: !reset []
    environment: {GF_SERVER_HTTP_ADDR: 127.0.0.1}
