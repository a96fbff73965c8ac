# A Ray head and workers, MLflow on PostgreSQL, and an S3 store. See docs/clusters.md.
#   infra/make_secrets.sh && docker compose -f infra/compose.yaml up --build
name: nilmbench

x-ray: &ray
  image: nilmbench
  pull_policy: never  # `mlflow` builds it, and the others start after that service
  shm_size: 4gb
  environment:
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?run infra/make_secrets.sh}
    AWS_ACCESS_KEY_ID: nilmbench
    AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?run infra/make_secrets.sh}
    NILMBENCH_STORE: s3://nilmbench/store?endpoint_override=s3:8333&scheme=http&region=us-east-1
    MLFLOW_TRACKING_URI: http://mlflow:5000
    MLFLOW_TRACKING_USERNAME: admin
    MLFLOW_TRACKING_PASSWORD: ${MLFLOW_PASSWORD:?run infra/make_secrets.sh}

services:
  head:
    <<: *ray
    command: [ray_node.sh, --head, --port=6379, --num-cpus=0, --dashboard-host=0.0.0.0]
    ports: ["127.0.0.1:8265:8265"]
    volumes: ["workspace:/workspace", "${NILMBENCH_DATA:-no-data}:/data:ro"]
    depends_on: [s3, mlflow]

  worker:
    <<: *ray
    command: [ray_node.sh, "--address=head:6379"]
    # Ray offers what a container is limited to. Without limits, each worker would offer the whole host.
    deploy:
      replicas: ${NILMBENCH_WORKERS:-2}
      resources:
        limits: {cpus: "${NILMBENCH_WORKER_CPUS:-1}", memory: "${NILMBENCH_WORKER_MEMORY:-4g}"}
    restart: on-failure
    depends_on: [head]

  mlflow:
    image: nilmbench
    build: {context: .., dockerfile: infra/Dockerfile}
    command: [mlflow_server.sh, --host=0.0.0.0, --artifacts-destination=/artifacts]
    environment:
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg://mlflow:${POSTGRES_PASSWORD:?run infra/make_secrets.sh}@postgres/mlflow
      MLFLOW_AUTH_ADMIN_PASSWORD: ${MLFLOW_PASSWORD:?run infra/make_secrets.sh}
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${MLFLOW_SECRET:?run infra/make_secrets.sh}
      MLFLOW_SERVER_ALLOWED_HOSTS: mlflow:5000,localhost:5000,127.0.0.1:5000
    ports: ["127.0.0.1:5000:5000"]
    volumes: ["artifacts:/artifacts"]
    depends_on:
      postgres: {condition: service_healthy}

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run infra/make_secrets.sh}
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=mlflow]
      interval: 3s
      retries: 20
    volumes: ["postgres:/var/lib/postgresql/data"]

  s3:
    image: chrislusf/seaweedfs:4.18
    # Only the S3 gateway, which asks for the keys, is reachable from other containers.
    command: [server, -dir=/data, -ip=127.0.0.1, -ip.bind=127.0.0.1, -master.telemetry=false, -s3, -s3.ip.bind=0.0.0.0,
      -s3.port.iceberg=0]
    environment:
      AWS_ACCESS_KEY_ID: nilmbench
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?run infra/make_secrets.sh}
      WEED_JWT_FILER_SIGNING_KEY: ${S3_SIGNING_KEY:?run infra/make_secrets.sh}  # guards its gRPC port
    volumes: ["s3:/data"]

volumes:
  artifacts:
  no-data:  # empty: the head's /data when NILMBENCH_DATA is not set
  postgres:
  s3:
  workspace:
