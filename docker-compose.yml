# `docker compose up` serves the models in docker/models, or the default one. See docs/docker.md.
name: peakbox

x-confined: &confined
  read_only: true
  tmpfs: ["/tmp:size=2g"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local  # rotates its files, which Docker's default driver does not

x-server: &server
  <<: *confined
  image: peakbox:cpu
  pull_policy: never
  init: true
  restart: unless-stopped
  stop_grace_period: 90s  # longer than PEAKBOX_STOP_TIMEOUT
  env_file:
    - path: .env
      required: false
  environment:
    PEAKBOX_API_KEY:  # passed only if it is set, since a blank key prevents startup
    # The server cannot see that its port is published on loopback only. With this list and no
    # key, it rejects DNS rebinding requests.
    PEAKBOX_ALLOWED_HOSTS: peakbox,replica,servers,nginx,host.docker.internal,${PEAKBOX_ALLOWED_HOSTS:-}
    # In .env, these two set the published address, so they must not reach the container.
    PEAKBOX_HOST: 0.0.0.0
    PEAKBOX_PORT: 8000
  volumes:
    - ${PEAKBOX_FOLDER:-./docker/models}:/models:ro
    - cache:/data
  networks:
    default:
      aliases: [servers]  # nginx and Prometheus resolve this name to every server

services:
  peakbox:
    <<: *server
    build:
      dockerfile: docker/Dockerfile
      target: cpu
    ports:
      - ${PEAKBOX_HOST:-127.0.0.1}:${PEAKBOX_PORT:-8000}:8000

  export:
    <<: *confined
    profiles: [export]
    image: peakbox:export
    pull_policy: never
    build:
      dockerfile: docker/Dockerfile
      target: export
      args: [PIP_EXTRA_INDEX_URL]
    network_mode: none
    volumes:
      - ${PEAKBOX_FOLDER:-./docker/models}:/models

  cameras:
    <<: *confined
    profiles: [cameras]
    image: peakbox:cameras
    pull_policy: never
    build:
      dockerfile: docker/Dockerfile
      target: cpu
    command: detect --cameras /etc/peakbox/cameras.yaml --output /data/cameras.jsonl
    init: true
    restart: unless-stopped
    stop_grace_period: 30s  # to send the last events
    env_file:
      - path: .env
        required: false
    environment:
      PEAKBOX_API_KEY:
      PEAKBOX_URL: http://peakbox:8000
    healthcheck:
      disable: true  # the image's check is for a server
    depends_on:
      peakbox:
        condition: service_healthy
    volumes:
      - ./docker/cameras.yaml:/etc/peakbox/cameras.yaml:ro
      - cameras:/data

  replica:
    <<: *server
    profiles: [replicas]
    deploy:
      replicas: 2
    depends_on:
      peakbox:
        condition: service_healthy  # by then the optimized graphs are in the shared cache

  nginx:
    <<: *confined
    profiles: [replicas]
    image: nginx:1.30-alpine
    user: nginx
    restart: unless-stopped
    stop_grace_period: 90s
    depends_on: [peakbox, replica]
    volumes:
      - ./docker/nginx.conf:/etc/nginx/nginx.conf:ro
    ports:
      - ${PEAKBOX_PROXY_HOST:-127.0.0.1}:${PEAKBOX_PROXY_PORT:-8080}:8080

  prometheus:
    <<: *confined
    profiles: [replicas, monitoring]
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    environment:
      PEAKBOX_API_KEY: ${PEAKBOX_API_KEY:-}
    # Prometheus takes a key from a file, and not from its environment.
    entrypoint:
      - sh
      - -c
      - printenv PEAKBOX_API_KEY > /tmp/api-key && exec prometheus "$$@"
      - prometheus
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
    volumes:
      - ./docker/prometheus:/etc/prometheus:ro
      - metrics:/prometheus
    ports:
      - 127.0.0.1:9090:9090  # it has no authentication

volumes:
  cache:
  cameras:
  metrics:
