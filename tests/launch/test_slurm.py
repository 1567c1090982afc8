import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import SMALL_RUN, flags, free_port

ROOT = Path(__file__).parents[2]


@pytest.fixture
def sbatch(program, tmp_path, monkeypatch):
    """Runs a copy of the script, as Slurm does, with an `srun` that starts two tasks on loopback."""
    port = free_port()
    variables = {
        "SLURM_SUBMIT_DIR": ROOT,
        "SLURM_JOB_ID": 7,
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "JAX_COORDINATOR_PORT": port,
        "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}",
    } | dict.fromkeys(["SLURM_NTASKS", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_NODES"], 2)
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    program("srun", 'export SLURM_LOCALID=0; SLURM_PROCID=1 "$@" >&2 & SLURM_PROCID=0 "$@"; wait $!')
    program("scontrol", 'echo scontrol "$@"')
    script = shutil.copy(ROOT / "launch/slurm.sh", tmp_path)
    return lambda *job: subprocess.run([script, *job], capture_output=True, text=True, timeout=400)


@pytest.mark.parametrize(("status", "then"), [(0, ""), (2, ""), (143, "scontrol requeue 7\n")])
def test_only_a_job_that_was_told_to_stop_queues_itself_again(sbatch, program, status, then):
    program("python", f'printf "%s|" "$JAX_PLATFORMS" "$@"; exit {status}')
    result = sbatch("pretrain", "my 'corpus'")
    assert (result.returncode, result.stdout) == (status, f"cuda,cpu|-m|bertjax|pretrain|my 'corpus'|{then}")


@pytest.mark.slow
def test_the_tasks_of_a_job_find_each_other(sbatch, program, corpus, tmp_path, monkeypatch):
    program("python", f'exec {sys.executable} "$@"')
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    result = sbatch("pretrain", corpus.path, "--out", tmp_path / "run", *flags(SMALL_RUN), "--json")
    assert "2 x CPU in 2 processes" in result.stderr and json.loads(result.stdout)["step"] == 20
