#!/usr/bin/env bash
# Sets up an environment, pretrains a small model on the built-in corpus, and fills a few masks.
# Arguments go to `bertjax pretrain`. Results go to OUT (default: runs/quickstart). Run it again to resume.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"

extras=
if nvidia-smi >/dev/null 2>&1; then extras=cuda; fi
use_environment "$extras"

out=${OUT:-runs/quickstart}
bertjax prepare demo: --vocab-size 2048 --out "$out/corpus"
bertjax pretrain "$out/corpus" --out "$out" --recipe fast --objective mlm --steps 2500 --seq-len 32 \
  --log-every 250 "$@"
bertjax fill-mask "$out" \
  "return true if the file [MASK] not exist." \
  "this method is [MASK] when the object is created." \
  "return a [MASK] of all the names."
