# shellcheck shell=bash
# The workers' start-up script, which deletes a slice that has had no work for 60 pauses.
# tpu.sh sets its arguments: the slice's name, the seconds in a pause, and gcloud's flags.

name=$1 pause=$2
shift 2
(
  export PATH=$PATH:/snap/bin
  idle=0
  while sleep "$pause"; do
    if pgrep -f "$name/launch/worker.sh" >/dev/null; then idle=0; else idle=$((idle + 1)); fi
    ((idle >= 60)) && gcloud compute tpus queued-resources delete "$name" --force --async "$@" && break
  done
) </dev/null >/dev/null 2>&1 &
