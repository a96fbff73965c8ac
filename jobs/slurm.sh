#!/usr/bin/env bash
#SBATCH --job-name=nilmbench
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --time=02:00:00
#SBATCH --signal=B:USR1@120
#
# A Ray cluster on the allocation for one command. From the checkout, with its environment active:
#   sbatch jobs/slurm.sh sweep --study redd-opm --workspace /shared/nilmbench
# Two to three minutes before the time limit, the sweep reports its finished results. The same command resumes it.
set -euo pipefail

RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
ip=$(python -c 'import socket, sys; print(socket.gethostbyname(sys.argv[1]))' "${nodes[0]}")
port=$((20000 + SLURM_JOB_ID % 10000))
trap 'jobs -p | xargs -r kill' EXIT

# Ray reads the node's memory, not the job's limit. A fifth of the limit is left for the driver and Ray's daemons.
memory_mib=${SLURM_MEM_PER_NODE:-$((${SLURM_MEM_PER_CPU:-0} * SLURM_CPUS_PER_TASK))}
memory_options=()
if ((memory_mib > 0)); then
    memory_options=(--memory=$((memory_mib * 2**20 * 6 / 10)) --object-store-memory=$((memory_mib * 2**20 * 2 / 10)))
fi

start_node() {
    # Since Slurm 22.05, srun does not inherit --cpus-per-task, and would hold the node to one CPU.
    srun --nodes=1 --ntasks=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" --nodelist="$1" \
        "$SLURM_SUBMIT_DIR/jobs/ray_node.sh" --num-cpus="$SLURM_CPUS_PER_TASK" "${memory_options[@]}" "${@:2}" &
}

wait_for_nodes() {
    for _ in {1..60}; do
        count=$(timeout 20 python -c 'import ray, sys; ray.init(sys.argv[1]); print(len(ray.nodes()))' "$ip:$port" 2>/dev/null) || true
        ((${count:-0} >= $1)) && return
        sleep 2
    done
    echo "Ray did not come up on $1 nodes." >&2
    return 1
}

start_node "${nodes[0]}" --head --node-ip-address="$ip" --port="$port" --include-dashboard=false
wait_for_nodes 1
for node in "${nodes[@]:1}"; do
    start_node "$node" --address="$ip:$port"
done
wait_for_nodes "${#nodes[@]}"

nilmbench "$@" --address "$ip:$port" &
driver_pid=$!
trap 'kill -TERM "$driver_pid" || true' USR1
# scancel sends SIGTERM to the driver too. The job, and with it the driver, would end if this shell did.
trap : TERM
while true; do
    exit_code=0
    wait "$driver_pid" || exit_code=$?  # also returns after a trap
    kill -0 "$driver_pid" 2>/dev/null || exit "$exit_code"
done
