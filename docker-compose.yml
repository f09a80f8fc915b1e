# The whole service, a container for each process. Needs API_TOKEN and POSTGRES_PASSWORD: see docs/how-to/deployment.md.
name: projections

# Add any other setting here. The values with ${...} come from .env.
x-settings: &settings
  DATABASE_URL: postgresql://projections:${POSTGRES_PASSWORD:?set it to letters and digits}@postgres:5432/projections
  REDIS_URL: redis://redis:6379/0
  PUBSUB_EMULATOR_HOST: pubsub:8085
  PUBSUB_PROJECT_ID: local
  STUDY_TIMEZONE: ${STUDY_TIMEZONE:-UTC}
  DAY_STARTS_AT: ${DAY_STARTS_AT:-0}
  ERASE_INACTIVE_AFTER_DAYS: ${ERASE_INACTIVE_AFTER_DAYS:-}
  BQ_SYNC_ENABLED: ${BQ_SYNC_ENABLED:-false}
  BQ_SYNC_PROJECT_ID: ${BQ_SYNC_PROJECT_ID:-}

# These services listen on the container's own network. Only `ports` opens anything to the host, and only to its loopback.
x-web-settings: &web-settings
  <<: *settings
  BIND_HOST: 0.0.0.0
  API_TOKEN: ${API_TOKEN:?set it to a long secret}

x-timing: &timing
  interval: 10s
  timeout: 5s
  retries: 6
  start_period: 60s

# Compose restarts a container that exits. It only marks one that fails its health check as unhealthy.
x-process: &process
  build: .
  init: true
  restart: unless-stopped
  cpus: 2
  mem_limit: 1g
  environment: *settings
  depends_on:
    migrate: {condition: service_completed_successfully}
    pubsub-setup: {condition: service_completed_successfully}
    redis: {condition: service_healthy}
  healthcheck:
    <<: *timing
    test:
      - CMD
      - python
      - -c
      - &get >-
        import http.client, sys;
        server = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]));
        server.request("GET", sys.argv[2]);
        sys.exit(server.getresponse().status != 200)
      - "9092"
      - /livez

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    # The last two options keep failing rows and statements, which may hold personal values, out of PostgreSQL's log.
    command: postgres -c max_connections=200 -c shared_buffers=256MB -c log_error_verbosity=terse -c log_min_error_statement=panic
    shm_size: 256m
    environment:
      POSTGRES_USER: projections
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it to letters and digits}
    ports: ["127.0.0.1:${POSTGRES_PORT:-5432}:5432"]
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      <<: *timing
      # Check over TCP: while the image creates the database, it runs a temporary server on a Unix socket only.
      test: [CMD, pg_isready, --host, 127.0.0.1, --port, "5432", --username, projections]

  redis:
    image: redis:7
    restart: unless-stopped
    command: [redis-server, --save, ""]
    healthcheck:
      <<: *timing
      test: [CMD, redis-cli, -p, "6379", ping]

  # The emulator keeps nothing. After it restarts, run `docker compose run --rm pubsub-setup`.
  pubsub:
    image: gcr.io/google.com/cloudsdktool/google-cloud-cli:emulators
    init: true
    restart: unless-stopped
    command: [gcloud, beta, emulators, pubsub, start, --project=local, "--host-port=0.0.0.0:8085"]
    ports: ["127.0.0.1:${PUBSUB_PORT:-8085}:8085"]
    healthcheck:
      <<: *timing
      test: [CMD, bash, -c, "exec 3<>/dev/tcp/127.0.0.1/8085"]

  migrate:
    build: .
    command: projections migrate --connect-wait 180
    environment: *settings
    depends_on:
      postgres: {condition: service_healthy}
      redis: {condition: service_healthy}

  pubsub-setup:
    build: .
    command: projections pubsub setup
    environment: *settings
    depends_on:
      pubsub: {condition: service_healthy}

  bridge:
    <<: *process
    command: projections probed bridge

  beat:
    <<: *process
    command: projections probed beat

  worker-progress:
    <<: *process
    command: projections probed worker -Q progress -c 2 -n progress@%h --without-gossip --without-mingle

  worker-sessions:
    <<: *process
    command: projections probed worker -Q sessions -c 2 -n sessions@%h --without-gossip --without-mingle

  worker-stats:
    <<: *process
    command: projections probed worker -Q stats -c 2 -n stats@%h --without-gossip --without-mingle

  worker-catalog:
    <<: *process
    command: projections probed worker -Q catalog -c 1 -n catalog@%h --without-gossip --without-mingle

  worker-maintenance:
    <<: *process
    command: projections probed worker -Q maintenance -c 2 -n maintenance@%h --without-gossip --without-mingle

  worker-cache:
    <<: *process
    command: projections probed worker -Q cache -c 2 -n cache@%h --without-gossip --without-mingle

  # For BigQuery, mount a key into this service and name it in BQ_SYNC_CREDENTIALS_PATH. Then add BQ_SYNC_ENABLED=true,
  # BQ_SYNC_PROJECT_ID and COMPOSE_PROFILES=bigquery to .env.
  worker-bigquery:
    <<: *process
    command: projections probed worker -Q bigquery -c 1 -n bigquery@%h --without-gossip --without-mingle

  worker-analytics:
    <<: *process
    profiles: [bigquery]  # Its queue exists only while BQ_SYNC_ENABLED is true.
    command: projections probed worker -Q analytics -c 1 -n analytics@%h --without-gossip --without-mingle

  api:
    <<: *process
    command: projections serve
    environment: *web-settings
    ports: ["127.0.0.1:${METRICS_PORT:-9092}:9092"]

  flower:
    <<: *process
    command: projections flower
    environment: *web-settings
    ports: ["127.0.0.1:${FLOWER_PORT:-5555}:5555"]
    healthcheck:
      <<: *timing
      test: [CMD, python, -c, *get, "5555", /healthcheck]

  prometheus:
    image: prom/prometheus:v2.53.4
    restart: unless-stopped
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    volumes: ["./deploy/prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    healthcheck:
      <<: *timing
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/healthy"]

volumes:
  postgres:
  prometheus:
