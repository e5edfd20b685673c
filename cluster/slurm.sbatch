#!/bin/sh
# The script of `harness submit --nodes 2 --gpus-per-node 4 --time 24:00:00`, for sbatch itself:
#
#   sbatch cluster/slurm.sbatch suites/papers/deaan-table4.yaml
#
# Submit it with the harness's environment active. Arguments go to `harness run`.
#SBATCH --job-name=harness
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --mem=96G
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append
exec python -P -m harness.sweep.slurm.supervisor "$@"
