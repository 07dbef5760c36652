# A Ray head, two workers, MLflow on PostgreSQL, and an S3 store. Only this machine reaches their ports.
#
#   export RAY_AUTH_TOKEN=$(openssl rand -hex 32) POSTGRES_PASSWORD=$(openssl rand -hex 16)
#   export AWS_ACCESS_KEY_ID=raytrain AWS_SECRET_ACCESS_KEY=$(openssl rand -hex 16)
#   docker compose -f cluster/compose.yaml up --build --detach
#   raytrain submit experiment.yaml cluster/overlays/compose.yaml --address http://127.0.0.1:8265
#
# MLflow is at http://127.0.0.1:5000. To read the runs from here, export AWS_ENDPOINT_URL=http://127.0.0.1:8333.

name: raytrain

x-credentials: &credentials
  AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?choose one}
  AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?choose one}

x-store: &store
  <<: *credentials
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"

x-node: &node
  image: raytrain:0.1.0-cpu
  init: true
  shm_size: 2gb
  environment:
    <<: *store
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?choose one}

services:
  head:
    <<: *node
    build: {context: .., dockerfile: cluster/Dockerfile, args: {TORCH: cpu}}
    command: ray start --head --block --num-cpus=0 --dashboard-host=0.0.0.0
    ports: ["127.0.0.1:8265:8265"]
    depends_on: {bucket: {condition: service_completed_successfully}}

  worker:
    <<: *node
    command: ray start --block --address=head:6379 --num-cpus=1
    deploy: {replicas: 2}
    restart: unless-stopped
    depends_on: [head]

  mlflow:
    image: raytrain:0.1.0-cpu
    command: >-
      mlflow server --host 0.0.0.0 --workers 1 --artifacts-destination s3://raytrain/mlflow
      --allowed-hosts mlflow:5000,127.0.0.1:5000,localhost:5000
    environment:
      <<: *store
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg2://mlflow:${POSTGRES_PASSWORD:?choose one}@postgres/mlflow
    ports: ["127.0.0.1:5000:5000"]
    depends_on: {postgres: {condition: service_healthy}, head: {condition: service_started}}

  postgres:
    image: postgres:17
    environment: {POSTGRES_USER: mlflow, POSTGRES_PASSWORD: "${POSTGRES_PASSWORD:?choose one}"}
    healthcheck: {test: pg_isready --host 127.0.0.1 --username mlflow, interval: 2s, retries: 30}
    volumes: ["postgres:/var/lib/postgresql/data"]

  s3:
    image: chrislusf/seaweedfs:4.18
    command: server -s3 -dir=/data -ip=s3 -master.telemetry=false -master.volumeSizeLimitMB=1024 -volume.max=0
    environment: *credentials
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["s3:/data"]

  bucket:
    image: chrislusf/seaweedfs:4.18
    entrypoint: [sh, -c, "until echo 's3.bucket.create -name raytrain' | weed shell -master=s3:9333; do sleep 1; done"]
    depends_on: [s3]

volumes: {postgres: {}, s3: {}}
