#!/usr/bin/env bash
# What tpu.sh does on each worker: install, start, follow or stop. The run outlives the connection.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"
cd "$ROOT"

running() { ! flock --nonblock lock true; }

case $1 in
  install)
    running && exit
    if [[ ! -d .venv ]] && ! find_python >/dev/null 2>&1; then # The TPU images have Python 3.10.
      python3 -m pip install --quiet --upgrade --target .uv uv
      .uv/bin/uv venv --quiet --seed --python 3.12 .venv
    fi
    use_environment tpu,gcs
    ;;
  start)
    exec 9>lock
    flock --nonblock 9 || exit 0
    rm -f status followed
    : >log
    setsid bash "$ROOT/launch/worker.sh" run >result 2>>log </dev/null &
    echo $! >pid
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
    [[ -s status ]] && exit "$(<status)"
    exit 1
    ;;
  stop)
    running || exit 0
    kill -TERM -- "-$(<pid)"
    flock --timeout 300 lock true || kill -KILL -- "-$(<pid)"
    ;;
esac
