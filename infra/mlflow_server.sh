#!/usr/bin/env bash
# MLflow's server behind a password, with its users in the same database as its runs.
set -euo pipefail
: "${MLFLOW_AUTH_ADMIN_PASSWORD:?}" "${MLFLOW_FLASK_SERVER_SECRET_KEY:?}"
MLFLOW_AUTH_CONFIG_PATH=$(mktemp)
export MLFLOW_AUTH_CONFIG_PATH MLFLOW_DISABLE_TELEMETRY=true MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false
export MLFLOW_MODEL_CATALOG_URI=
cat >"$MLFLOW_AUTH_CONFIG_PATH" <<END
[mlflow]
default_permission = NO_PERMISSIONS
database_uri = ${MLFLOW_BACKEND_STORE_URI:?}
admin_username = admin
auth_cache_ttl_seconds = 60
END
exec mlflow server --app-name basic-auth --workers 1 "$@"
