# shellcheck shell=bash disable=SC2154
# Sourced by tpu.sh, whose options it reads: how to create, reach, look at and delete the slice `name`.

# In the background, so that a signal is heeded at once.
call() {
  if [[ $dry_run ]]; then
    printf '%q ' "$@"
    echo
  else
    "$@" &
    wait $!
  fi
}

pause() {
  local count
  for ((count = ${1:-1}; count > 0; count--)); do call sleep "$PAUSE"; done
}

queued() { call gcloud compute tpus queued-resources "$@" "${where[@]}"; }

tpu_vm() {
  case $route in
    external) call gcloud compute tpus tpu-vm "$@" "${where[@]}" ;;
    internal) call gcloud compute tpus tpu-vm "$@" --internal-ip "${where[@]}" ;;
    tunnel) call gcloud alpha compute tpus tpu-vm "$@" --tunnel-through-iap "${where[@]}" ;;
  esac
}

on_workers() { tpu_vm ssh "$name" "--worker=$1" --ssh-flag=-oServerAliveInterval=30 "--command=$2"; }
worker() { on_workers "$1" "bash $name/launch/worker.sh $2"; }
slices() { queued list '--format=value(name.basename(),state.state)'; }
describe() { queued describe "$name" "--format=value($1)"; }
delete() { queued delete "$name" --force; }

create() {
  queued create "$name" "--node-id=$name" "--accelerator-type=$accelerator" "--runtime-version=$runtime" \
    "--metadata-from-file=startup-script=$scratch/startup.sh" ${create_flags[@]+"${create_flags[@]}"}
}

# Sets `state`: Google's own, or GONE, or UNKNOWN while Google is out of reach.
look() {
  local before=${state:-} listed
  state=UNKNOWN
  if listed=$(slices); then
    state=$(awk -v name="$name" '$1 == name { print ($2 ? $2 : "STATE_UNSPECIFIED") }' <<<"$listed")
    state=${state:-GONE}
  fi
  [[ $state == "$before" ]] || say "$name is $state."
}

# remove [COMMAND]: returns only once the slice is gone. COMMAND runs before each wait.
# Google refuses to delete in some states, such as PROVISIONING, after which the slice would start to bill.
remove() {
  until [[ $state == GONE ]]; do
    [[ $state == DELETING ]] || delete || true
    look
    if [[ $state != GONE ]]; then
      "${1:-true}"
      pause
    fi
  done
}
