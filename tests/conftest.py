import os
from pathlib import Path

import pytest

import bertjax as bj
from bertjax import runtime
from tests.helpers import SMALL_RUN, toy_text


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """One compilation cache for all workers and subprocesses, away from the user's."""
    base = tmp_path_factory.getbasetemp()
    os.environ["BERTJAX_CACHE"] = str(
        (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    )
    runtime.set_up()


@pytest.fixture(scope="session")
def toy_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "toy.txt"
    path.write_text(toy_text())
    return path


@pytest.fixture(scope="session")
def corpus(toy_file, tmp_path_factory):
    return bj.prepare(toy_file, out=tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="session")
def run(corpus, tmp_path_factory):
    """The folder of a finished run. Tests must not change it."""
    folder = tmp_path_factory.mktemp("run")
    bj.pretrain(corpus, out=folder, **SMALL_RUN)
    return folder


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("BERTJAX_TEST_DATA"):
        pytest.skip("BERTJAX_TEST_DATA does not name a folder of real data")
    return Path(os.environ["BERTJAX_TEST_DATA"])


@pytest.fixture(scope="session")
def hub():
    """Downloads a model's files. Only a failed download skips a test, and in CI not even that."""
    from huggingface_hub import snapshot_download

    def download(name, weights=True):
        try:
            return snapshot_download(
                name, allow_patterns=["*.json", "vocab.txt", *["model.safetensors"] * weights]
            )
        except Exception:
            if os.environ.get("CI"):
                raise
            pytest.skip(f"{name} cannot be downloaded")

    return download


@pytest.fixture
def messages(capsys):
    return lambda: capsys.readouterr().err
