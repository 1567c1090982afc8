#!/usr/bin/env bash
# Rents a Cloud TPU slice, trains on it with this checkout, and deletes it however the run ends.
#
#   launch/tpu.sh --zone ZONE --accelerator v5e-16 [OPTION...] -- pretrain gs://B/corpus --out gs://B/run ...
#
#   --spot                     Cheaper. After a preemption, the slice is created again and the run resumes.
#   --project PROJECT          Default: gcloud's own.
#   --runtime-version VERSION  The workers' image. Default: by the accelerator.
#   --create-flag FLAG         Also passed to `gcloud compute tpus queued-resources create`. May be repeated.
#   --dry-run                  Print the commands and run none.
#
# Ctrl-C saves the run and deletes the slice. If this terminal is lost, the run goes on, and the same command
# follows it again. A slice deletes itself after half an hour without work.
set -euo pipefail

ROOT=$(cd "$(dirname "$0")/.." && pwd)
PAUSE=${BERTJAX_PAUSE:-30} # Seconds between looks at the slice.
MOST_FAILURES=4
CONNECTION_LOST=255

say() { echo "launch: $*" >&2; }
refuse() {
  echo "error: $*" >&2
  exit 2
}

read_options() {
  zone='' accelerator='' runtime='' project='' dry_run='' create_flags=(--async)
  while (($#)); do
    [[ $1 != --*=* ]] || set -- "${1%%=*}" "${1#*=}" "${@:2}"
    case $1 in
      --zone) zone=${2:-} && shift ;;
      --accelerator) accelerator=${2:-} && shift ;;
      --runtime-version) runtime=${2:-} && shift ;;
      --project) project=${2:-} && shift ;;
      --create-flag) create_flags+=("${2:-}") && shift ;;
      --spot) create_flags+=(--spot) ;;
      --dry-run) dry_run=yes ;;
      -h | --help) sed -n '2,/^set/s/^# \{0,1\}//p' "$0" && exit ;;
      --) shift && break ;;
      pretrain | finetune) break ;;
      *) refuse "unknown option $1. bertjax's own flags come after pretrain or finetune." ;;
    esac
    shift || refuse "the last option has no value."
  done
  [[ $zone && $accelerator ]] || refuse "give --zone and --accelerator. See --help."
  [[ ${1:-} == pretrain || ${1:-} == finetune ]] || refuse "end with a pretrain or finetune command."
  command=("$@")
  where=("--zone=$zone" ${project:+"--project=$project"} --quiet)

  accelerator=${accelerator/#v5e-/v5litepod-}
  case $accelerator in
    v[234]-*) : "${runtime:=tpu-ubuntu2204-base}" ;;
    v5litepod-*) : "${runtime:=v2-alpha-tpuv5-lite}" ;;
    v5p-*) : "${runtime:=v2-alpha-tpuv5}" ;;
    v6e-*) : "${runtime:=v2-alpha-tpuv6e}" ;;
  esac
  [[ $runtime ]] || refuse "give --runtime-version for $accelerator, or a name such as v5e-16 or v4-32."
}

check_paths() {
  local each flag=''
  out=''
  for each in "${command[@]:1}"; do
    if [[ $each == --* ]]; then
      flag=${each%%=*}
      [[ $each == *=* ]] || continue
      each=${each#*=}
    fi
    case $flag in
      --out) out=${each%/} ;;
      '' | --init | --train | --dev)
        [[ ! -e $each ]] || refuse "the workers cannot read $each. Copy it to a bucket, and give its gs:// path."
        ;;
    esac
  done
  [[ $out == gs://?* ]] || refuse "--out must be on gs://, since the workers' disks go with the slice."
}

checksum() { printf '%s\0' "$@" | cksum | cut -d ' ' -f 1; }

# tpus GROUP VERB ARGUMENT...: in the background, so that a signal is heeded at once.
tpus() {
  local words=(gcloud compute tpus "$@" "${where[@]}")
  if [[ $dry_run ]]; then
    printf '%q ' "${words[@]}"
    echo
  else
    "${words[@]}" &
    wait $!
  fi
}

on_workers() { tpus tpu-vm ssh "$name" "--worker=$1" --ssh-flag=-oServerAliveInterval=30 "--command=$2"; }
worker() { on_workers "$1" "bash $name/launch/worker.sh $2"; }
slices() { tpus queued-resources list '--format=value(name.basename(),state.state)'; }
delete() { tpus queued-resources delete "$name" --force; }

# Waits out a lost network. Prints nothing if there is no such slice.
state() {
  local listed
  until listed=$(slices); do sleep "$PAUSE"; done
  awk -v name="$name" '$1 == name { print $2 }' <<<"$listed"
}

pack() {
  printf '%s\0' "${command[@]}" >"$scratch/arguments"
  tar -czf "$scratch/checkout.tar.gz" --exclude=__pycache__ \
    -C "$ROOT" bertjax launch setup.cfg pyproject.toml README.md -C "$scratch" arguments
  {
    echo '#!/usr/bin/env bash'
    printf 'set --'
    printf ' %q' "$name" "$PAUSE" "${where[@]}"
    echo
    cat "$ROOT/launch/watchdog.sh"
  } >"$scratch/startup.sh"
}

create() {
  tpus queued-resources create "$name" "--node-id=$name" "--accelerator-type=$accelerator" \
    "--runtime-version=$runtime" "--metadata-from-file=startup-script=$scratch/startup.sh" "${create_flags[@]}"
}

# Each step may be repeated, and leaves a run that is under way alone.
train() {
  local unpack="mkdir -p $name.new && tar -xzf $name.tar.gz -C $name.new && mv $name.new $name"
  tpus tpu-vm scp "$scratch/checkout.tar.gz" "$name:$name.tar.gz" --worker=all &&
    on_workers all "[ -d $name ] || { $unpack; } && bash $name/launch/worker.sh install" &&
    worker all start && under_way=yes &&
    worker all follow # The host that logs need not be worker 0.
}

count_failure() {
  ((++failures < MOST_FAILURES)) && return
  say "giving up after $failures failures in a row. The same command resumes the run."
  exit 1
}

supervise() {
  local now before='' failures=0 status=0 last started under_way=''
  while true; do
    now=$(state)
    [[ $now == "$before" ]] || say "$name is ${now:-gone}."
    before=$now
    case $now in
      '' | DELETING) say "it was deleted from elsewhere." && exit 1 ;;
      SUSPENDING | SUSPENDED | FAILED)
        if [[ $now == FAILED ]]; then count_failure; else failures=0; fi
        say "creating it again."
        under_way='' status=0
        # A request that was preempted is never queued again by itself.
        if delete; then create; fi
        ;;
      ACTIVE)
        started=$SECONDS last=$status status=0
        train || status=$?
        ((status)) || return 0
        # A preemption looks like any failure at first.
        sleep "$PAUSE"
        [[ $(state) == ACTIVE ]] || continue
        if ((status == CONNECTION_LOST)) && [[ $under_way ]]; then
          say "the connection is lost. The run goes on."
          continue
        fi
        ((SECONDS - started < 1800)) || failures=0 last=0
        # Status 2 is a mistake, or else a bucket that was out of reach for a while.
        ((status != 2 || last != 2)) || exit 2
        count_failure
        say "trying again after status $status."
        worker all stop || true
        ;;
    esac
    sleep "$PAUSE"
  done
}

clean_up() {
  local status=$? listed child
  set +e
  trap '' INT TERM HUP PIPE
  say "cleaning up." || exec >/dev/null 2>&1 # Ctrl-C also ends a `tee` that reads this.
  for child in $(jobs -p); do kill "$child" 2>/dev/null; done
  if listed=$(slices) && ! grep -q "^${name}[[:space:]]" <<<"$listed"; then
    say "nothing is left to pay for."
  else
    if ((status)) && grep -q "^${name}[[:space:]]*ACTIVE" <<<"$listed"; then
      say "letting the workers save."
      worker all stop
    fi
    say "deleting $name."
    if ! delete; then
      say "IT MAY STILL COST MONEY. Delete it with: $(dry_run=yes delete)"
      status=1
    fi
  fi
  rm -rf "$scratch"
  exit "$status"
}

read_options "$@"
check_paths
# The same command finds its slice again, and another with the same --out is told apart.
family=bertjax-$(checksum "$out")
name=$family-$(checksum "$accelerator" "${command[@]}")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
pack

if [[ $dry_run ]]; then
  create
  slices
  train
  echo "# Each worker runs: bertjax$(printf ' %q' "${command[@]}")"
  delete
  exit
fi

command -v gcloud >/dev/null || refuse "gcloud is not installed."
# gcloud refuses to copy to several workers through an agent that lacks its key.
key=$(cut -d ' ' -f 2 ~/.ssh/google_compute_engine.pub 2>/dev/null || echo "no key")
[[ ${SSH_AUTH_SOCK:-} && $(ssh-add -L 2>/dev/null) == *"$key"* ]] || unset SSH_AUTH_SOCK
existing=$(slices)
existing=$(awk -v family="$family-" 'index($1, family) == 1 { print $1 }' <<<"$existing")
[[ ! $existing || $existing == "$name" ]] ||
  refuse "the slice $existing writes to $out, under another command. Stop that, or delete the slice."
trap clean_up EXIT
trap 'exit 130' INT
trap 'exit 143' TERM
trap 'trap - EXIT; rm -rf "$scratch"; exit 129' HUP
[[ $existing ]] || create
supervise
