# docker compose -f compose/compose.yaml [--profile monitoring] up --build [--scale decode=2]
name: splitserve

x-service: &service
  image: splitserve:cpu
  pull_policy: never
  read_only: true
  tmpfs: ["/tmp:exec"]
  init: true
  restart: unless-stopped
  # A service drains for up to 25 s before it exits.
  stop_grace_period: 30s

x-environment: &environment
  SPLITSERVE_HOST: 0.0.0.0
  SPLITSERVE_ROUTER: router:50051
  SPLITSERVE_LOG_FORMAT: json
  # These pass through from your shell, if they are set there.
  SPLITSERVE_API_KEY:
  SPLITSERVE_SECRET:

x-check: &check
  test: [CMD, splitserve, health, "localhost:50051"]
  interval: 10s
  timeout: 10s
  # A worker may need this long to download and load a model.
  start_period: 60m

x-worker: &worker
  <<: *service
  depends_on: [router]
  # A worker sizes its threads and its cache by these limits. 0 is no limit.
  cpus: ${WORKER_CPUS:-0}
  mem_limit: ${WORKER_MEMORY:-0}
  # A drain is followed by moving the streams that outlast it, and by saving the cache.
  stop_grace_period: 70s
  healthcheck: *check
  volumes: ["models:/models", "kernels:/kernels"]

x-worker-environment: &worker-environment
  <<: *environment
  SPLITSERVE_GRPC_PORT: "50051"
  SPLITSERVE_OWN_CONTAINER: "true"
  # Without limits, the ranks of all workers divide the host's cores and memory by this count.
  # Raise it then, when you add workers with --scale.
  SPLITSERVE_HOST_RANKS: ${HOST_RANKS:-2}
  SPLITSERVE_MODEL:
  SPLITSERVE_MAX_MODEL_LEN:
  SPLITSERVE_DTYPE:
  SPLITSERVE_KV_CACHE_DTYPE:
  SPLITSERVE_LOCAL_PREFILL_TOKENS:
  SPLITSERVE_HOST_CACHE:
  SPLITSERVE_DISK_CACHE:
  SPLITSERVE_DISK_CACHE_SIZE:
  SPLITSERVE_TARGET_TTFT_MS:
  SPLITSERVE_TARGET_ITL_MS:
  HF_TOKEN:

services:
  redis:
    image: redis:7-alpine
    command: [redis-server, --bind, 0.0.0.0, --protected-mode, "no", --save, ""]
    restart: unless-stopped
    healthcheck:
      test: [CMD, redis-cli, -h, localhost, ping]
      interval: 10s

  router:
    <<: *service
    # This builds the image for all the services, which is one reason why they depend on it. The
    # other is that they then stop first, and drain while the router still runs.
    build: {context: .., dockerfile: compose/Dockerfile, target: cpu}
    command: [router]
    environment:
      <<: *environment
      SPLITSERVE_REDIS: redis://redis:6379
      SPLITSERVE_SERVED_MODEL_NAME:
      SPLITSERVE_TARGET_TTFT_MS:
      SPLITSERVE_TARGET_ITL_MS:
    ports: ["127.0.0.1:50051:50051"]
    healthcheck: *check

  gateway:
    <<: *service
    depends_on: [router]
    command: [gateway]
    environment: *environment
    ports: ["127.0.0.1:8000:8000"]
    healthcheck:
      <<: *check
      test: [CMD, splitserve, health, "http://localhost:8000"]

  prefill:
    <<: *worker
    command: [prefill]
    environment:
      <<: *worker-environment
      SPLITSERVE_LAYOUT: ${PREFILL_LAYOUT:-tp=1}

  decode:
    <<: *worker
    command: [decode]
    environment:
      <<: *worker-environment
      SPLITSERVE_LAYOUT: ${DECODE_LAYOUT:-tp=1}

  prometheus:
    image: prom/prometheus:v3.5.0
    profiles: [monitoring]
    restart: unless-stopped
    configs:
      - {source: prometheus, target: /etc/prometheus/prometheus.yml}

  grafana:
    image: grafana/grafana:12.1.0
    profiles: [monitoring]
    restart: unless-stopped
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboard.json
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboard.json:ro
    ports: ["127.0.0.1:3000:3000"]

configs:
  prometheus:
    content: |
      scrape_configs:
        - job_name: splitserve
          scrape_interval: 5s
          authorization: {credentials: "${SPLITSERVE_API_KEY:-none}"}
          static_configs: [{targets: ["gateway:8000"]}]

volumes:
  models:
  kernels:
