# From the checkout's root: docker build -f infra/Dockerfile -t nilmbench .
FROM python:3.14-slim

# KubeRay's probes call wget.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends wget && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY conf /src/conf
COPY nilmbench /src/nilmbench
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[server]" \
    && useradd --create-home --uid 1000 nilmbench \
    && install --directory --owner nilmbench /workspace /artifacts
COPY --chmod=755 jobs/ray_node.sh infra/mlflow_server.sh /usr/local/bin/

USER 1000
# Without this file, a Ray head asks the cloud metadata addresses who hosts it.
RUN echo 'provider: {type: local}' > /home/nilmbench/ray_bootstrap_config.yaml
ENV HOME=/home/nilmbench \
    RAY_AUTH_MODE=token \
    PYTHONUNBUFFERED=1 \
    RAY_USAGE_STATS_ENABLED=0 \
    MLFLOW_DISABLE_TELEMETRY=true \
    AWS_EC2_METADATA_DISABLED=true \
    NILMBENCH_WORKSPACE=/workspace
WORKDIR /workspace
CMD ["nilmbench", "--help"]
