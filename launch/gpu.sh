#!/usr/bin/env bash
# Runs the GPU tests, then the benchmark of base at lengths 128 and 512. Arguments go to the benchmark.
# It needs no network if the Python at hand has JAX for CUDA, Flax, orbax, PyTorch, transformers and pytest.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"
cd "$ROOT"

if ! nvidia-smi --list-gpus; then
  echo "error: there is no NVIDIA GPU here." >&2
  exit 2
fi
export JAX_PLATFORMS=cuda,cpu
python=$(find_python)
if ! "$python" -c 'import flax, jax, orbax.checkpoint, pytest, torch, transformers; jax.devices()' 2>/dev/null; then
  use_environment cuda13,test # The version of CUDA that PyTorch brings.
  python=python
fi

status=0
XLA_PYTHON_CLIENT_PREALLOCATE=false "$python" -m pytest tests/system/test_gpu.py || status=$?
"$python" benchmarks/pretrain.py base:256 --attention-dropout 0 --rounds 1 "$@"
"$python" benchmarks/pretrain.py base:64 --seq-len 512 --attention-dropout 0 --rounds 1 "$@"
exit $status
