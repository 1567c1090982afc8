# shellcheck shell=bash
# Sourced by the other scripts: makes .venv in the checkout, installs bertjax there, and activates it.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# Grain has no build for Python 3.15 yet.
find_python() {
  local name
  for name in ${PYTHON:+"$PYTHON"} python3.14 python3 python3.13 python3.12; do
    if "$name" -c 'import sys; sys.exit(not (3, 12) <= sys.version_info < (3, 15))' 2>/dev/null; then
      echo "$name"
      return
    fi
  done
  echo "error: bertjax needs Python 3.12 to 3.14. Install 3.14, or name it in PYTHON." >&2
  return 2
}

# use_environment [EXTRAS]: EXTRAS is a comma-separated list from setup.cfg.
use_environment() {
  local extras=${1:-} venv=${BERTJAX_VENV:-$ROOT/.venv} python
  local stamp=$venv/installed-$extras
  if [[ ! -x $venv/bin/pip ]]; then
    python=$(find_python)
    "$python" -m venv "$venv"
  fi
  if ! cmp -s "$ROOT/setup.cfg" "$stamp"; then
    echo "Installing bertjax into $venv" >&2
    "$venv/bin/pip" install --quiet --disable-pip-version-check --editable "$ROOT${extras:+[$extras]}"
    cp "$ROOT/setup.cfg" "$stamp"
  fi
  export PATH=$venv/bin:$PATH
}
