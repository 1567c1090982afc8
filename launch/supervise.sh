# shellcheck shell=bash disable=SC2154
# Sourced by tpu.sh: keeps a run going on a slice, and knows when to give up.

MOST_FAILURES=4
SHORTAGE_PAUSES=10
SHORTAGE='no more capacity|insufficient capacity|stockout|resource_pool_exhausted|not have enough resources'
MISTAKE=2 STALLED=124 CONNECTION_LOST=255 # Exit statuses.

# Each step may be repeated, and leaves a run that is under way alone.
train() {
  local unpack="mkdir -p -m 700 $name.new && tar -xzf $name.tar.gz -C $name.new && mv $name.new $name"
  local install="timeout 30m bash $name/launch/worker.sh install"
  tpu_vm scp "$scratch/checkout.tar.gz" "$name:$name.tar.gz" --worker=all &&
    on_workers all "[ -d $name ] || { $unpack; } && $install" &&
    worker all start && under_way=yes &&
    worker all follow # The host that logs need not be worker 0.
}

give_up() {
  say "giving up $2. The same command resumes the run."
  exit "$1"
}

request_slice() {
  local reason
  under_way='' granted='' last_status=0
  requesting=yes
  if reason=$(create 2>&1); then
    requesting=''
    look
    [[ $state != GONE ]] || after_refusal "none. The request was accepted, but is not listed."
  else
    requesting=''
    after_refusal "$reason"
  fi
}

# after_refusal REASON: a shortage is waited out, since a request costs nothing.
after_refusal() {
  say "Google gave no slice. Its reason: $1"
  if grep -qiE "$SHORTAGE" <<<"$1"; then
    say "waiting for chips."
    pause "$SHORTAGE_PAUSES"
  else
    ((++refusals < MOST_FAILURES)) || give_up 1 "after $refusals refusals in a row"
    pause $((2 ** refusals))
  fi
}

# after_failure STATUS: failures count only while the run gets no further than it did before.
after_failure() {
  local status=$1 step
  pause # A preemption looks like any failure at first.
  look
  [[ $state == ACTIVE ]] || return 0
  if ((status == CONNECTION_LOST)) && [[ $under_way ]]; then
    say "the connection is lost. The run goes on."
    return
  fi
  worker all stop || true
  step=$(worker 0 last-step | tail -n 1) || true
  if [[ $step =~ ^[0-9]+$ ]] && ((step > furthest)); then furthest=$step failures=0 last_status=0; fi
  if ((status == last_status)); then
    # Not at the first, which may be a bucket that was out of reach for a while.
    ((status != MISTAKE)) || give_up "$MISTAKE" "after the same kind of error twice"
    ((status != STALLED)) || give_up 1 "after two stalls in a row"
  fi
  ((++failures < MOST_FAILURES)) || give_up 1 "after $failures failures in a row"
  say "trying again after status $status."
  last_status=$status under_way=''
}

supervise() {
  local refusals=0 failures=0 furthest=0 last_status=0 under_way='' granted='' reason
  while true; do
    look
    case $state in
      GONE | DELETING | SUSPENDING | SUSPENDED)
        if [[ $granted ]] && ! preempted; then give_up 1 "since the slice was deleted from elsewhere"; fi
        remove # A request that was preempted is never queued again by itself.
        request_slice
        ;;
      FAILED)
        reason=$(describe state.failedData.error.message) || true
        remove
        granted=''
        after_refusal "${reason:-none.}"
        ;;
      ACTIVE)
        granted=yes refusals=0
        train && return
        after_failure $?
        ;;
      UNKNOWN) pause ;;
      *) granted=yes && pause ;;
    esac
  done
}

# A slice that somebody deletes is also suspended on its way out.
preempted() { [[ $state == SUSPEND* && $(describe state.stateInitiator) != USER ]]; }

offer_to_leave() {
  [[ -z ${offered:-} ]] || return 0
  offered=yes
  trap 'say "IT MAY STILL COST MONEY. Delete it with: $(dry_run=yes delete)"; rm -rf "$scratch"; exit 1' INT
  say "the slice is not gone yet. This keeps trying until it is, unless you press Ctrl-C."
}

clean_up() {
  local status=$? child
  set +e
  trap '' INT TERM HUP PIPE
  say "cleaning up." || exec >/dev/null 2>&1 # Ctrl-C also ends a `tee` that reads this.
  for child in $(jobs -p); do kill "$child" 2>/dev/null; done
  [[ -z ${requesting:-} ]] || pause # A request that was cut off may still arrive.
  look
  if ((status)) && [[ $state == ACTIVE ]]; then
    say "letting the workers save."
    worker all stop
  fi
  remove offer_to_leave
  say "nothing is left to pay for."
  rm -rf "$scratch"
  exit "$status"
}
