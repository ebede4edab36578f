#!/bin/bash
# Trains the minGPT example under SLURM. From the repository's root, with its environment active:
#
#   sbatch examples/cluster/train.sbatch RUN_DIR [overrides for train.py]
#
#SBATCH --job-name=mingpt
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=2
# One GPU for each task. They are asked for by node, since Lightning and NCCL need each task to see all of its node's.
#SBATCH --gres=gpu:2
#SBATCH --cpus-per-task=4
# This includes the shared memory in /dev/shm, which NCCL and loaders' workers use.
#SBATCH --mem=16G
#SBATCH --time=04:00:00
# Keep the allocation when a node fails.
#SBATCH --no-kill
# Five minutes before the time limit, snapshot and stop. Then go back into the queue, and add to the same log.
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

set -u
run_dir=${1:?"Give the folder for the run, on a disk that all nodes share."}
shift
max_requeues=20

# Only this job's tasks may join the run.
LIGHTNING_FT_TOKEN=$(python -c 'import secrets; print(secrets.token_hex())')
export LIGHTNING_FT_TOKEN

# The coordinator runs beside this script, so that task 0 may die like any other.
port=$((20000 + SLURM_JOB_ID % 10000))
lightning-ft coordinator --host "$(hostname)" --port "$port" &
coordinator=$!
trap 'kill "$coordinator"' EXIT

# Keep the other tasks when a node fails, when a task fails, and however long ago the first one ended.
srun --no-kill --kill-on-bad-exit=0 --wait=0 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
  python examples/mingpt/train.py "run_dir=$run_dir" trainer.accelerator=cuda ++trainer.deterministic=true \
  "trainer.devices=$SLURM_NTASKS_PER_NODE" "++trainer.num_nodes=$SLURM_JOB_NUM_NODES" \
  "++strategy.coordinator=tcp://$(hostname):$port/mingpt" "$@"
status=$?

# srun reports its worst task, which may have died hours ago. Unless that is a plain error, ask the run's own record.
if ((status > 2)); then
  lightning-ft status --watch "$run_dir"
  status=$?
fi
# 75: it stopped, and can be resumed. 4: all tasks were lost at once.
if (((status == 75 || status == 4) && ${SLURM_RESTART_COUNT:-0} < max_requeues)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
