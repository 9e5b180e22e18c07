#!/usr/bin/env bash
# usage: sbatch [SBATCH OPTION...] deploy/limber.sbatch PROGRAM [ARGUMENT...]
# Runs a trainer on however many nodes Slurm grants. When it is preempted or nears its time limit,
# it saves and goes back into the queue. After `limber stop` it ends with exit code 3.
#
#   LIMBER_DIR         the job directory, on a shared file system (limber-<job id> here)
#   REPLICAS_PER_NODE  how many ranks each node runs (1)
#   ATTEMPTS           how often one allocation starts a job that keeps losing a rank (3)
#   GRACE_SECONDS      how long ranks may outlast the first that exits, before they are killed (600)
#   MIN_REPLICAS       if set, the others train on while this many remain, and only a lost rank is
#                      started again. Give sbatch --no-kill to outlive a node too.
#
#SBATCH --job-name=limber
#SBATCH --nodes=1-2
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -uo pipefail

if (($# == 0)) || [[ -z ${SLURM_JOB_ID-} ]]; then
  echo "usage: sbatch [SBATCH OPTION...] limber.sbatch PROGRAM [ARGUMENT...]" >&2
  exit 2
fi
export LIMBER_DIR=${LIMBER_DIR:-$PWD/limber-$SLURM_JOB_ID}
: "${REPLICAS_PER_NODE:=1}" "${ATTEMPTS:=3}" "${GRACE_SECONDS:=600}"
for name in REPLICAS_PER_NODE ATTEMPTS GRACE_SECONDS ${MIN_REPLICAS:+MIN_REPLICAS}; do
  if [[ ! ${!name} =~ ^[1-9][0-9]*$ ]]; then
    echo "limber.sbatch: $name is \"${!name}\", but must be a whole number from 1 up" >&2
    exit 2
  fi
done

# A job inherits its submitter's variables. These would outrank srun's, or hide the job from squeue.
unset LIMBER_RANK LIMBER_REPLICAS LIMBER_LAUNCH_ID TORCHELASTIC_RUN_ID OMPI_COMM_WORLD_RANK \
  PMI_RANK PMI_ID "${!SQUEUE_@}"

readonly stopped=143 lost_a_peer=75
export LIMBER_STOP_CODE=3 # after `limber stop`, which must not lead to a requeue

# Slurm 24.11 starts a job once more at its end if it has requeued itself in a preemption's grace.
stopped_for_good=$LIMBER_DIR/stopped-$SLURM_JOB_ID
if [[ ${SLURM_RESTART_COUNT-} && -e $stopped_for_good ]]; then
  echo "limber.sbatch: \`limber stop\` has ended this job; submit a new one to go on" >&2
  exit "$LIMBER_STOP_CODE"
fi
rm -f "$stopped_for_good"

srun=
told_to_stop=0

# Were this shell to end, Slurm would kill the ranks in the middle of their save. srun passes a
# SIGUSR1 on to its tasks, whereas it answers a SIGTERM by killing them.
trap 'told_to_stop=1; kill -USR1 "$srun" 2>/dev/null' TERM USR1

# usage: keep_rank ATTEMPTS STEM PROGRAM...
# One task. It leaves STEM.<task>.<code>, with the last exit code of its rank, or 137 if it is killed.
# shellcheck disable=SC2317 # srun calls it
keep_rank() {
  local left rank status told_to_stop=0 own=$2.$SLURM_PROCID
  trap 'told_to_stop=1; kill -USR1 "$rank" 2>/dev/null' TERM USR1 INT
  trap : HUP USR2 # the rank gets them too
  : >"$own.137"
  for ((left = $1 - 1; ; left--)); do
    "${@:3}" <&0 &
    rank=$!
    while kill -0 "$rank" 2>/dev/null; do wait "$rank"; done
    wait "$rank"
    status=$?
    ((left > 0 && (status == 75 || (status > 128 && status != 143)))) || break
    ((status != 75)) || sleep 1 # for the rank that may have caused it to say so
    if ((told_to_stop)) || [[ $(ls "$2".*.[0-3] 2>/dev/null) ]]; then break; fi
  done
  ((status == 137)) || mv "$own.137" "$own.$status"
  return "$status"
}

# Without --wait, a frozen rank would hold the allocation until its time limit.
options=(--wait="$GRACE_SECONDS")
starts_of_a_rank=1
if [[ ${MIN_REPLICAS-} ]]; then
  export LIMBER_ELASTIC_MIN_REPLICAS=$MIN_REPLICAS
  options=(--wait=0 --no-kill)
  starts_of_a_rank=$ATTEMPTS ATTEMPTS=1
fi
ended=$LIMBER_DIR/exit-$SLURM_JOB_ID
mkdir -p "$LIMBER_DIR" || exit 1

run_ranks() {
  srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks-per-node="$REPLICAS_PER_NODE" \
    --ntasks=$((SLURM_JOB_NUM_NODES * REPLICAS_PER_NODE)) --export=ALL \
    --kill-on-bad-exit=0 "${options[@]}" \
    bash -c "$(declare -f keep_rank); keep_rank \"\$@\"" rank "$starts_of_a_rank" "$ended" "$@" &
  srun=$!
  # A signal ends a wait early. The last wait only fetches the exit code.
  while kill -0 "$srun" 2>/dev/null; do wait "$srun"; done
  wait "$srun"
}

# usage: judge_ranks SRUN_CODE   Prints the exit code that counts.
judge_ranks() {
  local status=$1 codes
  codes=$(printf '%s\n' "$ended".* | sed -n 's/.*\.\([0-9][0-9]*\)$/\1/p' | sort -rn)
  # Once a task has been killed for memory, srun exits 1 in place of the highest code.
  if ((status == 1)); then status=$(head -n 1 <<<"${codes:-1}"); fi
  # The highest may be that of a rank that an elastic job did without.
  for code in $codes; do
    if [[ ${MIN_REPLICAS-} ]] && ((code == 0 || code == 3 || (code < 3 && status != stopped))); then
      status=$code
    fi
  done
  echo "$status"
}

# Prints this job's name for scontrol, if it still runs. That is not always its id, since the last
# task of an array has the whole array's. Call it in a subshell, which then ignores signals.
running_job() {
  local pause listed
  trap '' TERM USR1
  for pause in 0 1 2 4 8; do # a busy controller times out now and then
    sleep "$pause"
    listed=$(squeue --noheader --jobs="$SLURM_JOB_ID" --states=RUNNING --format='%A %i') && break
  done
  sed -n "s/^$SLURM_JOB_ID //p" <<<"$listed"
}

for ((attempt = 1; ; attempt++)); do
  rm -f "$ended".*
  run_ranks "$@"
  status=$? srun=
  status=$(trap '' TERM USR1 && judge_ranks "$status" && rm -f "$ended".*)
  ((status != LIMBER_STOP_CODE)) || : >"$stopped_for_good"
  ((status == lost_a_peer || status > 128)) || exit "$status"

  # Slurm has cancelled or requeued the job itself. A requeue would revive a cancelled one.
  job=$(running_job)
  [[ $job ]] || exit 1

  if ((status == stopped || told_to_stop)); then
    # Exiting would end the job for good, unless the site lists the code in RequeueExit.
    scontrol requeue "$job" && exit 0
    exit "$stopped"
  fi
  ((attempt < ATTEMPTS)) || exit "$status"
  echo "limber.sbatch: a rank was lost (exit code $status); starting again" >&2
done
