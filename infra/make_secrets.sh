#!/usr/bin/env bash
# Writes infra/.env with random secrets for compose.yaml. An existing one is kept: the volumes depend on it.
set -euo pipefail
file="$(dirname "$0")/.env"
[[ -e $file ]] && exit
umask 077
for name in RAY_AUTH_TOKEN S3_SECRET S3_SIGNING_KEY POSTGRES_PASSWORD MLFLOW_PASSWORD MLFLOW_SECRET; do
    echo "$name=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')"
done >"$file"
