#!/usr/bin/env bash
# usage: sbatch [SBATCH OPTION...] deploy/limber.sbatch PROGRAM [ARGUMENT...]
# Runs a trainer on however many nodes Slurm grants. When it is preempted or nears its time limit,
# it saves and goes back into the queue.
#
#   LIMBER_DIR         the job directory, on a shared file system (limber-<job id> here)
#   REPLICAS_PER_NODE  how many ranks each node runs (1)
#   ATTEMPTS           how often one allocation starts a job that keeps losing a rank (3)
#
#SBATCH --job-name=limber
#SBATCH --nodes=1-2
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR1@120
set -uo pipefail

if (($# == 0)) || [[ -z ${SLURM_JOB_ID-} ]]; then
  echo "usage: sbatch [SBATCH OPTION...] limber.sbatch PROGRAM [ARGUMENT...]" >&2
  exit 2
fi
export LIMBER_DIR=${LIMBER_DIR:-$PWD/limber-$SLURM_JOB_ID}
# The last task of an array has the whole array's id.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job=${job:-$SLURM_JOB_ID}

readonly stopped=143 lost_a_peer=75
srun=
told_to_stop=0

# Were this shell to end, Slurm would kill the ranks in the middle of their save. srun passes a
# SIGUSR1 on to its tasks, whereas it answers a SIGTERM by killing them.
trap 'told_to_stop=1; kill -USR1 "$srun" 2>/dev/null' TERM USR1

run_ranks() {
  srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks-per-node="${REPLICAS_PER_NODE:-1}" \
    --ntasks=$((SLURM_JOB_NUM_NODES * ${REPLICAS_PER_NODE:-1})) --kill-on-bad-exit=0 "$@" &
  srun=$!
  # A signal ends a wait early. The last wait only fetches the exit code.
  while kill -0 "$srun" 2>/dev/null; do wait "$srun"; done
  wait "$srun"
}

for ((attempt = 1; ; attempt++)); do
  run_ranks "$@"
  status=$? srun=
  ((status == lost_a_peer || status > 128)) || exit "$status"

  # Slurm has cancelled or requeued the job itself. A requeue would revive a cancelled one.
  [[ $(squeue --noheader --jobs="$job" --format=%T) == RUNNING ]] || exit 1

  if ((status == stopped || told_to_stop)); then
    # Exiting would end the job for good, unless the site lists the code in RequeueExit.
    scontrol requeue "$job" && exit 0
    exit "$stopped"
  fi
  ((attempt < ${ATTEMPTS:-3})) || exit "$status"
  echo "limber.sbatch: a rank was lost (exit code $status); starting again" >&2
done
