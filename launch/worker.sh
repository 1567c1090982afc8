#!/usr/bin/env bash
# What tpu.sh does on each worker: install, start, follow, stop or last-step. The run outlives the connection.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"
cd "$ROOT"

SECONDS_TO_SAVE=${BERTJAX_SECONDS_TO_SAVE:-300}
STALLED=124
PAUSES_A_MINUTE=2
PAUSES_A_LOOK=10

mapfile -d '' options <options
mapfile -d '' variables <variables
for variable in "${variables[@]}"; do export "${variable?}"; done
out=${options[0]} pause=${options[1]} stall_minutes=${options[2]}

running() { ! flock --nonblock lock true; }

stop() {
  running || return 0
  kill -TERM -- "-$(<pid)"
  flock --timeout "$SECONDS_TO_SAVE" lock true || kill -KILL -- "-$(<pid)"
}

# From the bucket, since only one host logs. The TPU is left to the run.
last_step() { JAX_PLATFORMS=cpu timeout 120 "${BERTJAX_VENV:-.venv}/bin/python" launch/last_step.py "$out"; }

# watch PID: stops that run if it stalls. Here and not in tpu.sh, so that it works with the laptop shut.
watch() {
  local step='' before waited=0
  while sleep "$pause" && [[ $(<pid) == "$1" ]] && running; do
    ((++waited % PAUSES_A_LOOK == 0)) || continue
    before=$step
    step=$(last_step) || step=$before
    [[ $step == "$before" ]] || waited=0
    if ((waited >= stall_minutes * PAUSES_A_MINUTE)) && [[ $(<pid) == "$1" ]] && running; then
      echo "launch: no new step for $stall_minutes minutes. If that is normal, raise --stall-minutes." >>log
      touch stalled
      stop
      return
    fi
  done
}

case $1 in
  install)
    running && exit
    if [[ ! -d .venv ]] && ! find_python >/dev/null 2>&1; then # The TPU images have Python 3.10.
      python3 -m pip install --quiet --upgrade --target .uv uv
      .uv/bin/uv venv --quiet --seed --python 3.14 .venv
    fi
    use_environment tpu,gcs
    ;;
  start)
    exec 9>lock
    flock --nonblock 9 || exit 0
    rm -f status followed stalled
    : >log
    setsid bash "$ROOT/launch/worker.sh" run >result 2>>log </dev/null &
    echo $! >pid
    setsid bash "$ROOT/launch/worker.sh" watch $! &>watch.log </dev/null 9>&- &
    ;;
  run)
    use_environment tpu,gcs
    mapfile -d '' arguments <arguments
    trap : TERM # It is for bertjax, which saves first.
    status=0
    # Named, so that JAX fails without a TPU instead of using the CPU.
    JAX_PLATFORMS=${JAX_PLATFORMS:-tpu,cpu} python -m bertjax "${arguments[@]}" || status=$?
    echo $status >status
    ;;
  follow)
    if [[ -e followed ]]; then lines=5; else lines=+1; fi
    touch followed
    if running; then tail -n $lines -f --pid "$(<pid)" log >&2; else tail -n $lines log >&2; fi
    cat result
    [[ -e stalled ]] && exit $STALLED
    [[ -s status ]] && exit "$(<status)"
    exit 1
    ;;
  stop) stop ;;
  watch) watch "$2" ;;
  last-step) last_step ;;
esac
