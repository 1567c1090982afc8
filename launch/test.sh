#!/usr/bin/env bash
# Sets up an environment and runs the tests. Arguments go to pytest.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"

use_environment test
cd "$ROOT"
pytest --numprocesses auto --maxprocesses 4 "$@"
