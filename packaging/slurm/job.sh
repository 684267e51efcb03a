#!/usr/bin/env bash
# Runs a command as the workers of a job. See docs/guides/cluster.md.
#
#   sbatch job.sh python train.py
#   SERVERS=2 sbatch --nodes=6 job.sh python train.py    # the last two nodes sum for the others
#
#SBATCH --job-name=pushmesh
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
set -euo pipefail

servers=${SERVERS:-0}
if (($# == 0)) || [[ ! $servers =~ ^(0|[1-9][0-9]*)$ ]] || ((servers >= SLURM_JOB_NUM_NODES)); then
  echo "usage: [SERVERS=N] sbatch job.sh COMMAND..., with N less than the number of nodes" >&2
  exit 2
fi

# A token of the job's own, which srun passes on, so that the nodes need not share a home folder.
export PUSHMESH_TOKEN=${PUSHMESH_TOKEN:-$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')}

if ((servers == 0)); then
  exec srun --kill-on-bad-exit "$@"
fi

# Workers and servers are two steps, so they need to be told where to meet.
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
hosts=$((${#nodes[@]} - servers))
# This script runs on the first node, where another job may have the port.
port=$((10000 + SLURM_JOB_ID % 20000))
while (: <>"/dev/tcp/127.0.0.1/$port") 2>/dev/null; do port=$((port + 1)); done
export PUSHMESH_SCHEDULER=${nodes[0]}:$port PUSHMESH_HOST_SCHEDULER=1
export PUSHMESH_WORKERS=$((hosts * SLURM_NTASKS_PER_NODE)) PUSHMESH_SERVERS=$servers

IFS=,
srun --nodelist="${nodes[*]:hosts}" --nodes="$servers" --ntasks="$servers" --ntasks-per-node=1 \
  --cpus-per-task="$SLURM_CPUS_ON_NODE" pushmesh server &
srun --nodelist="${nodes[*]:0:hosts}" --nodes="$hosts" --ntasks="$PUSHMESH_WORKERS" \
  --kill-on-bad-exit "$@"
wait $!
