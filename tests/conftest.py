import os
import threading
from pathlib import Path

import pytest

import bertjax as bj
from bertjax.system import runtime
from bertjax.system.hub import LONGEST_WAIT
from tests.bucket import Server
from tests.helpers import SMALL_RUN, toy_text

if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > LONGEST_WAIT:  # For the oracles' own downloads.
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(LONGEST_WAIT)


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


@pytest.fixture
def bucket(monkeypatch, tmp_path, request):
    """gs://bucket on loopback, for subprocesses. No client looks for credentials or for a cloud."""
    server = Server()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    request.addfinalizer(server.shutdown)
    address = f"http://127.0.0.1:{server.server_port}"
    variables = {
        "STORAGE_EMULATOR_HOST": address,
        "FSSPEC_GCS": '{"token": "anon"}',
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "GCSFS_NO_TELEMETRY": "1",
        "NO_GCE_CHECK": "true",
        # A file that does not exist ends Google's search for credentials at its first step.
        "GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path / "no-credentials"),
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
        "TENSORSTORE_GCS_BACKEND": "gcs",
        "TENSORSTORE_GCS_HTTP_URL": address,
        "TENSORSTORE_GCS_HTTP_VERSION": "v1",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    from gcsfs.core import GCSFileSystem

    return GCSFileSystem(token="anon", endpoint_url=address, use_listings_cache=False)
