# PostgreSQL, Prefect, MLflow and a GPU worker. docs/docker.md says how to start them.
name: vlmflow

x-service: &service
  image: vlmflow:cuda
  pull_policy: never
  init: true
  restart: unless-stopped

x-checks: &checks
  interval: 10s
  timeout: 5s
  retries: 5
  start_period: 3m

x-no-telemetry: &no-telemetry
  DO_NOT_TRACK: "true"
  PREFECT_SERVER_ANALYTICS_ENABLED: "false"
  MLFLOW_DISABLE_TELEMETRY: "true"
  MLFLOW_MODEL_CATALOG_URI: ""

services:
  postgres:
    image: postgres:15.14-bookworm
    user: postgres
    restart: unless-stopped
    environment:
      POSTGRES_USER: vlmflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password for the database}
    configs:
      - {source: databases, target: /docker-entrypoint-initdb.d/databases.sql}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      <<: *checks
      # Over TCP, which the image's temporary server for the first start does not answer.
      test: [CMD, pg_isready, --host, 127.0.0.1, --port, "5432", --username, vlmflow]

  prefect:
    <<: *service
    command: [prefect, server, start, --host, 0.0.0.0, --port, "4200"]
    environment:
      <<: *no-telemetry
      PGPASSWORD: ${POSTGRES_PASSWORD:?}  # not in the address, where it would need escaping
      PREFECT_HOME: /data/prefect
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://vlmflow@postgres:5432/prefect
      PREFECT_SERVER_API_AUTH_STRING: vlmflow:${VLMFLOW_PASSWORD:?choose a password for the two UIs}
      PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS: http://${VLMFLOW_HOST:-127.0.0.1}:4200
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT: "false"
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /data/prefect-ui
    ports: ["${VLMFLOW_HOST:-127.0.0.1}:4200:4200"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      <<: *checks
      test: [CMD, curl, --fail, --noproxy, "*", "http://127.0.0.1:4200/api/health"]

  mlflow:
    <<: *service
    command: [mlflow, server, --app-name, vlmflow, --host, 0.0.0.0, --port, "5000", --workers, "1"]
    environment:
      <<: *no-telemetry
      PGPASSWORD: ${POSTGRES_PASSWORD:?}
      VLMFLOW_PASSWORD: ${VLMFLOW_PASSWORD:?}
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg2://vlmflow@postgres:5432/mlflow
      MLFLOW_ARTIFACTS_DESTINATION: /data/mlflow-artifacts
      MLFLOW_SERVER_ALLOWED_HOSTS: "*"
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    ports: ["${VLMFLOW_HOST:-127.0.0.1}:5000:5000"]
    volumes: ["artifacts:/data"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      <<: *checks
      test: [CMD, curl, --fail, --noproxy, "*", "http://127.0.0.1:5000/health"]

  worker:
    <<: *service
    build: {context: .., dockerfile: docker/Dockerfile}
    command: [vlmflow, serve]  # with both servers named, it registers the forms and runs a worker
    environment:
      VLMFLOW_HOME: /data
      HF_TOKEN:
      PREFECT_API_URL: http://prefect:4200/api
      PREFECT_API_AUTH_STRING: vlmflow:${VLMFLOW_PASSWORD:?}
      PREFECT_UI_URL: http://${VLMFLOW_HOST:-127.0.0.1}:4200/v2
      PREFECT_WORKER_WEBSERVER_HOST: 127.0.0.1
      PREFECT_WORKER_WEBSERVER_PORT: "8080"
      MLFLOW_TRACKING_URI: http://mlflow:5000
      MLFLOW_TRACKING_USERNAME: vlmflow
      MLFLOW_TRACKING_PASSWORD: ${VLMFLOW_PASSWORD:?}
      VLMFLOW_MLFLOW_URL: http://${VLMFLOW_HOST:-127.0.0.1}:5000
    volumes:
      - store:/data
      - ${VLMFLOW_WORK:?name the folder of your configs and data}:/work:ro
    shm_size: 16gb  # for NCCL and the loader processes
    stop_grace_period: 40s
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
    depends_on:
      prefect: {condition: service_healthy}
      mlflow: {condition: service_healthy}
    healthcheck:
      <<: *checks
      test: [CMD, curl, --fail, --noproxy, "*", "http://127.0.0.1:8080/health"]

configs:
  databases:
    content: |
      CREATE DATABASE prefect;
      CREATE DATABASE mlflow;

volumes:
  postgres:
  artifacts:
  store:
