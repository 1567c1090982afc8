"""The notebooks' first two cells, on made-up runtimes."""

import json
import subprocess
import sys
from fnmatch import filter as matching
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import jax
import pytest

import bertjax as bj
from bertjax.lab import notebooks

ROOT = Path(__file__).parents[2]
RUNTIMES = {  # Their devices and their packages.
    "cpu": ([], ["jax_cuda12_plugin", "libtpu"]),
    "gpu": (["/dev/nvidia0"], ["jax_cuda12_plugin", "libtpu"]),
    "newer gpu": (["/dev/nvidia0"], ["jax_cuda13_plugin"]),
    "tpu": (["/dev/vfio/0"], ["jax_cuda12_plugin", "libtpu"]),
    "older tpu": (["/dev/accel0"], ["libtpu"]),
    "other device": (["/dev/vfio/0"], []),
}


def lookups(runtime):
    devices, packages = RUNTIMES[runtime]
    return {"glob": lambda pattern: matching(devices, pattern), "find_spec": lambda name: name in packages}


def install_cell(name):
    cells = json.loads((ROOT / f"notebooks/{name}.ipynb").read_text())["cells"]
    return next("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")


@pytest.fixture
def session(monkeypatch):
    """One without bertjax. Its pip upgrades the packages in `upgrades`, of which only numpy is loaded."""
    session = SimpleNamespace(asked=[], upgrades=[], pip_error="", shell=Mock())

    def pip(words, **_):
        session.asked.append(words[-1])
        return SimpleNamespace(returncode=int(bool(session.pip_error)), stderr=session.pip_error)

    def run(runtime, notebook="pretrain"):
        with monkeypatch.context() as patch:
            patch.chdir(ROOT / "notebooks")
            patch.setattr("IPython.get_ipython", lambda: session.shell)
            patch.setattr("glob.glob", lookups(runtime)["glob"])
            patch.setattr("importlib.util.find_spec", lookups(runtime)["find_spec"])
            patch.setattr(subprocess, "run", pip)
            patch.setattr(metadata, "packages_distributions", lambda: {"numpy": ["numpy"], "idle": ["idle"]})
            patch.setattr(metadata, "version", lambda name: len(session.asked) * (name in session.upgrades))
            exec(install_cell(notebook), {})

    session.run = run
    return session


@pytest.mark.parametrize(
    ("runtime", "notebook", "extras"),
    [
        ("cpu", "pretrain", ""),
        ("gpu", "finetune", "cuda"),
        ("newer gpu", "activation", "cuda13"),
        ("tpu", "japanese", "ja,tpu"),
        ("older tpu", "acoustic", "tpu"),
        ("other device", "pretrain", ""),
    ],
)
def test_the_install_cell_asks_for_the_runtimes_extra(session, runtime, notebook, extras):
    session.run(runtime, notebook)
    assert session.asked == [f"bertjax[{extras}] @ {ROOT.resolve().as_uri()}"]


def test_all_notebooks_install_in_the_same_way():
    cells = [install_cell(path.stem) for path in ROOT.glob("notebooks/*.ipynb")]
    assert len({cell.rpartition("\nif not ")[0] for cell in cells}) == 1


def test_python_restarts_only_if_a_loaded_package_was_replaced(session):
    session.upgrades = ["idle"]
    session.run("gpu")
    session.shell.kernel.do_shutdown.assert_not_called()
    session.asked, session.upgrades = [], ["numpy"]
    with pytest.raises(RuntimeError, match="Run all again"):
        session.run("gpu")
    session.shell.kernel.do_shutdown.assert_called_once_with(restart=True)


def test_a_failed_install_shows_what_pip_said(session):
    session.pip_error = "No matching distribution"
    with pytest.raises(AssertionError, match="No matching distribution"):
        session.run("gpu")


@pytest.fixture
def colab(monkeypatch):
    """Sets the runtime, what JAX finds on it, and JAX_PLATFORMS. Returns Google Drive."""

    def enter(runtime, backend="cpu", platforms=None):
        for name, lookup in lookups(runtime).items():
            monkeypatch.setattr(notebooks, name, lookup)
        config, found = SimpleNamespace(jax_platforms=platforms), Mock(side_effect=[backend])
        stand_in = SimpleNamespace(config=config, default_backend=found, __version__=jax.__version__)
        monkeypatch.setattr(notebooks, "jax", stand_in)
        monkeypatch.setitem(sys.modules, "google.colab", Mock())
        return sys.modules["google.colab"].drive

    return enter


@pytest.mark.parametrize("state", [("cpu",), ("gpu", "gpu"), ("tpu", "tpu"), ("gpu", "cpu", "cpu")])
def test_in_colab_results_go_to_drive(colab, state):
    drive = colab(*state)
    assert bj.workspace("x") == Path(drive.mount.call_args.args[0], "MyDrive/bertjax/x")


@pytest.mark.parametrize(
    ("runtime", "backend", "message"),
    [
        ("gpu", "cpu", r"a GPU that JAX does not see.*jax\[cuda12\]=="),
        ("tpu", RuntimeError("libtpu is too old"), r"(?s)a TPU.*jax\[tpu\]==.*libtpu is too old"),
    ],
)
def test_colab_stops_if_jax_does_not_see_the_accelerator(colab, runtime, backend, message):
    colab(runtime, backend)
    with pytest.raises(bj.UsageError, match=message):
        bj.workspace("x")


def test_elsewhere_an_unseen_accelerator_is_only_a_warning(colab, monkeypatch):
    colab("gpu")
    monkeypatch.delitem(sys.modules, "google.colab")
    monkeypatch.setattr(notebooks, "log", log := Mock())
    assert bj.workspace("x") == Path("runs/x") and "does not see" in str(log.warning.call_args)
