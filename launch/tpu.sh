#!/usr/bin/env bash
# Rents a Cloud TPU slice, trains on it with this checkout, and deletes it however the run ends.
#
#   launch/tpu.sh --zone ZONE --accelerator v5e-16 [OPTION...] -- pretrain gs://B/corpus --out gs://B/run ...
#
#   --spot                     Cheaper. After a preemption, the slice is created again and the run resumes.
#   --project PROJECT          Default: gcloud's own.
#   --env NAME                 Give the workers this exported variable. May be repeated.
#                              HF_TOKEN, and a TFDS_DATA_DIR on gs://, go without asking.
#   --stall-minutes N          Restart a run that logs no new step for this long. Default: 30.
#   --internal-ips             No external addresses. Connect through Identity-Aware Proxy.
#   --same-network             No external addresses. Connect directly, from within the slice's network.
#   --runtime-version VERSION  The workers' image. Default: by the accelerator.
#   --create-flag FLAG         Also passed to `gcloud compute tpus queued-resources create`. May be repeated.
#   --dry-run                  Check the flags and print the commands, without the network.
#
# Ctrl-C saves the run and deletes the slice. If this terminal is lost, the run goes on, and the same command
# follows it again. A slice deletes itself after half an hour without work.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"
# shellcheck source=launch/slice.sh
source "$ROOT/launch/slice.sh"
# shellcheck source=launch/supervise.sh
source "$ROOT/launch/supervise.sh"

PAUSE=${BERTJAX_PAUSE:-30} # Seconds between looks at the slice.

say() { echo "launch: $*" >&2; }
refuse() {
  echo "error: $*" >&2
  exit 2
}

# Only by name, since any user of a machine can read a command's arguments.
add_variable() {
  [[ $1 =~ ^[A-Za-z_][A-Za-z0-9_]*$ ]] || refuse "--env takes only a name. Export the variable first."
  printenv "$1" >/dev/null || refuse "a variable that --env names is not set. Export it first."
  variables+=("$1")
}

read_options() {
  zone='' accelerator='' runtime='' project='' dry_run='' create_flags=() route=external stall_minutes=30
  variables=()
  [[ -z ${HF_TOKEN:-} ]] || variables+=(HF_TOKEN)
  [[ ${TFDS_DATA_DIR:-} != gs://* ]] || variables+=(TFDS_DATA_DIR)
  while (($#)); do
    [[ $1 != --*=* ]] || set -- "${1%%=*}" "${1#*=}" "${@:2}"
    case $1 in
      --zone) zone=${2:-} && shift ;;
      --accelerator) accelerator=${2:-} && shift ;;
      --runtime-version) runtime=${2:-} && shift ;;
      --project) project=${2:-} && shift ;;
      --create-flag) create_flags+=("${2:-}") && shift ;;
      --env) add_variable "${2:-}" && shift ;;
      --stall-minutes) stall_minutes=${2:-} && shift ;;
      --internal-ips) [[ $route == internal ]] || route=tunnel ;;
      --same-network) route=internal ;;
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
  [[ $stall_minutes =~ ^[1-9][0-9]{0,5}$ ]] || refuse "--stall-minutes must be a whole number above 0."
  [[ $route == external ]] || create_flags+=(--internal-ips)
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

read_out() {
  local word previous=''
  out=''
  for word in "${command[@]}"; do
    [[ $previous != --out ]] || out=${word%/}
    [[ $word != --out=* ]] || out=${word#--out=} out=${out%/}
    previous=$word
  done
  [[ $out == gs://?* ]] || refuse "--out must be on gs://, since the workers' disks go with the slice."
}

in_checkout() { PYTHONPATH=$ROOT JAX_PLATFORMS=cpu "$@"; }

python_with_bertjax() {
  local python
  for python in ${PYTHON:+"$PYTHON"} "${BERTJAX_VENV:-$ROOT/.venv}/bin/python" python3; do
    in_checkout "$python" -c 'import bertjax.cli' 2>/dev/null && echo "$python" && return
  done
  return 1
}

# Sets `inputs`: the gs:// paths that the command reads, one a line.
check_command() {
  local python
  if ! python=$(python_with_bertjax); then
    if [[ $dry_run ]]; then
      say "bertjax's flags are NOT checked, since it is not installed here."
      return
    fi
    use_environment gcs
    python=python
  fi
  inputs=$(in_checkout "$python" "$ROOT/launch/check.py" "${command[@]}") || exit 2
}

# With gcloud, which is logged in even where Python's libraries are not.
check_bucket() {
  local path bucket=${out#gs://}
  while IFS= read -r path; do
    [[ -z $path ]] || gcloud storage ls "$path" ${project:+"--project=$project"} </dev/null >/dev/null ||
      refuse "$path does not exist, or you may not read it. Nothing was rented."
  done <<<"$inputs"$'\n'"gs://${bucket%%/*}"
}

checksum() { printf '%s\0' "$@" | cksum | cut -d ' ' -f 1; }

# Variables travel in the archive, over SSH. The start-up script is metadata, which a project's viewers can read.
pack() {
  local variable
  printf '%s\0' "${command[@]}" >"$scratch/arguments"
  printf '%s\0' "$out" "$PAUSE" "$stall_minutes" >"$scratch/options"
  for variable in ${variables[@]+"${variables[@]}"}; do
    say "the workers get $variable."
    printf '%s=%s\0' "$variable" "${!variable}"
  done >"$scratch/variables"
  tar -czf "$scratch/checkout.tar.gz" --exclude=__pycache__ \
    -C "$ROOT" bertjax launch setup.cfg pyproject.toml README.md -C "$scratch" arguments options variables
  chmod 600 "$scratch/checkout.tar.gz" # scp gives its copies the same mode.
  {
    echo '#!/usr/bin/env bash'
    printf 'set --'
    printf ' %q' "$name" "$PAUSE" "${where[@]}"
    echo
    cat "$ROOT/launch/watchdog.sh"
  } >"$scratch/startup.sh"
}

read_options "$@"
read_out
check_command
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
[[ $existing ]] || check_bucket
trap clean_up EXIT
trap 'exit 130' INT
trap 'exit 143' TERM
trap 'trap - EXIT; rm -rf "$scratch"; exit 129' HUP
supervise
