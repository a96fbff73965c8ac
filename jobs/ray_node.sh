#!/usr/bin/env bash
# Runs a Ray node in the foreground, with token authentication and without calls to cloud metadata addresses.
#   ray_node.sh --head --port=6379        or        ray_node.sh --address=HEAD:6379
set -euo pipefail

: "${RAY_AUTH_TOKEN:=$(cat "${RAY_AUTH_TOKEN_PATH:?set RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH}")}"
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 MLFLOW_DISABLE_TELEMETRY=true
export PYTHONUNBUFFERED=1  # for C's streams too, or a crash would lose the end of a trial's log
export AWS_EC2_METADATA_DISABLED="${AWS_EC2_METADATA_DISABLED:-true}"

# Ray's sockets need a short, plain path, which a batch job's TMPDIR often is not.
[[ ${TMPDIR:-/tmp} =~ ^[[:alnum:]_./-]{1,32}$ && ${TMPDIR:-} != *[![:ascii:]]* ]] || export RAY_TMPDIR=${RAY_TMPDIR:-/tmp}

# A head asks the metadata addresses who hosts it, unless ~/ray_bootstrap_config.yaml says so. It gets a home of
# its own with that file, and with links to all that is in the real one.
home=$(mktemp -d)
[[ ! -d ${HOME:-} ]] || find "$HOME/" -mindepth 1 -maxdepth 1 ! -name ray_bootstrap_config.yaml -exec ln -s {} "$home" \;
echo 'provider: {type: local}' >"$home/ray_bootstrap_config.yaml"
HOME=$home exec ray start --block --disable-usage-stats "$@"
