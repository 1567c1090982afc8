#!/usr/bin/env bash
# Trains on a Slurm cluster's GPUs, with one process a node. From the checkout, on a disk that the nodes share:
#
#   sbatch --nodes 2 --gpus-per-node 8 --time 4:00:00 launch/slurm.sh pretrain corpus --out runs/base ...
#
# Two minutes before its time is up, the job saves and queues itself again.
#SBATCH --job-name=bertjax
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-gpu=4
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# Slurm runs a copy of this file, from elsewhere.
environment=${SLURM_SUBMIT_DIR:?Submit this with sbatch.}/launch/environment.sh
if [[ ! -f $environment ]]; then
  echo "error: run sbatch from the top of bertjax's checkout." >&2
  exit 2
fi
# shellcheck source=launch/environment.sh
source "$environment"
use_environment cuda

status=0
# Named, so that JAX fails without a GPU instead of using the CPU.
JAX_PLATFORMS=${JAX_PLATFORMS:-cuda,cpu} srun python -m bertjax "$@" || status=$?
if ((status == 143)); then scontrol requeue "$SLURM_JOB_ID"; fi
exit $status
