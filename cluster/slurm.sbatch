#!/bin/bash
# A Ray cluster for the length of one Slurm job. With raytrain's environment active, on a disk that the nodes share:
#
#   sbatch --nodes=4 --gpus-per-node=8 --time=24:00:00 cluster/slurm.sbatch experiment.yaml
#
# Five minutes before the time limit the run saves and the job goes back into the queue, to resume.
#SBATCH --job-name=raytrain
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --signal=B:USR1@300
#SBATCH --open-mode=append
set -euo pipefail

# Other users can reach these nodes' ports, so the cluster has a token of its own, and no dashboard.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=$((20000 + SLURM_JOB_ID % 10000))
export RAY_ADDRESS="${nodes[0]}:$port" # this script runs on the first node

daemons=()
trap 'kill "${daemons[@]}" 2>/dev/null || true; wait' EXIT
start_on() {
  srun --overlap --nodes=1 --ntasks=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" --nodelist="$1" \
    ray start --block --temp-dir="/tmp/ray-$SLURM_JOB_ID" "${@:2}" &
  daemons+=($!)
}
start_on "${nodes[0]}" --head --port="$port" --include-dashboard=false
for node in "${nodes[@]:1}"; do
  start_on "$node" --address="$RAY_ADDRESS"
done

# `num_workers: auto` takes the GPUs that it finds, so all nodes must have joined.
timeout 600 python - "${#nodes[@]}" <<'PYTHON'
import sys, time
import ray

while not ray.is_initialized():
    try:
        ray.init(logging_level="error")
    except ConnectionError:
        time.sleep(2)
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[1]):
    time.sleep(2)
PYTHON

raytrain submit "$@" &
driver=$! out_of_time=""
trap 'out_of_time=yes; kill -TERM "$driver"' USR1
trap 'kill -TERM "$driver"' TERM
# A signal ends `wait` before the driver has ended.
until status=0; wait "$driver" || status=$?; ! kill -0 "$driver" 2>/dev/null; do :; done
if [[ -n $out_of_time && $status -gt 128 ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
