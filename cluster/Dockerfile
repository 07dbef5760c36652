# One image for the head, the workers and MLflow. From the repository's root:
#
#   docker build -f cluster/Dockerfile -t raytrain:0.1.0 .                           # CUDA
#   docker build -f cluster/Dockerfile -t raytrain:0.1.0-cpu --build-arg TORCH=cpu .
#
# torch's CUDA wheels bring their own libraries, NCCL among them. The host needs only a driver and the NVIDIA runtime.

FROM python:3.11-slim-bookworm
ARG TORCH=cuda

# g++ is for torch.compile, and wget for KubeRay's health checks.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ wget && rm -rf /var/lib/apt/lists/*

COPY constraints.txt /src/
RUN case "$TORCH" in \
      cpu) index="--index-url https://download.pytorch.org/whl/cpu" ;; \
      cuda) index="" ;; \
      *) echo "TORCH is cpu or cuda" >&2; exit 2 ;; \
    esac && pip install --no-cache-dir $index "$(grep '^torch==' /src/constraints.txt)"

COPY pyproject.toml README.md /src/
COPY raytrain /src/raytrain
RUN pip install --no-cache-dir --constraint /src/constraints.txt '/src[hf,optuna]' boto3 psycopg2-binary

RUN useradd --create-home --uid 1000 ray
USER ray
WORKDIR /home/ray
# Ray asks cloud metadata services where it runs, unless it finds this file.
RUN echo 'provider: {type: local}' > ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0 MLFLOW_DISABLE_TELEMETRY=true MLFLOW_MODEL_CATALOG_URI="" HF_HUB_DISABLE_TELEMETRY=1 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
