"""gs:// paths, against a stand-in for Cloud Storage on loopback."""

import json

import numpy as np
import pytest

from tests.helpers import SMALL_RUN, assert_trees_close, command, finish, flags, weights

pytestmark = pytest.mark.slow


def test_a_corpus_and_a_run_live_in_a_bucket(bucket, run, toy_file, tmp_path, monkeypatch):
    def bertjax(*arguments):
        return finish(command(*arguments))

    bertjax("prepare", toy_file, "--out", "gs://bucket/corpus")
    pretrain = "pretrain", "gs://bucket/corpus", "--out", "gs://bucket/run", *flags(SMALL_RUN)
    monkeypatch.setenv("BERTJAX_CACHE", str(tmp_path / "another machine"))
    assert "Copying gs://bucket/corpus" in bertjax(*pretrain)[1]
    steps = {path.split("/")[3] for path in bucket.find("bucket/run/checkpoints")}
    assert steps == {"10", "15", "20"}

    # As if it had died while it saved step 20, and step 15 had lost its arrays.
    bucket.rm("bucket/run/checkpoints/20/commit_success.txt")
    bucket.rm("bucket/run/checkpoints/15/weights/ocdbt.process_0", recursive=True)
    _, log = bertjax(*pretrain)
    assert "15 is damaged" in log and "Resuming after step 10" in log and "Copying" not in log
    assert "Traceback" not in log and len(log.splitlines()) < 20
    records = bucket.cat("bucket/run/metrics.jsonl").splitlines()
    assert [json.loads(record)["step"] for record in records] == [
        1,
        2,
        4,
        5,
        6,
        8,
        10,
        12,
        14,
        15,
        16,
        18,
        20,
    ]

    bertjax("export", "gs://bucket/run", "--out", "gs://bucket/hf")
    bertjax("export", "gs://bucket/hf", "--out", tmp_path / "hf")
    assert_trees_close(weights(tmp_path / "hf"), weights(run), 0)
    bucket.pipe("bucket/texts.txt", b"bada kile\nmoni\n")
    bertjax("embed", "gs://bucket/run", "gs://bucket/texts.txt", "--out", "gs://bucket/vectors.npy")
    assert np.load(bucket.open("bucket/vectors.npy")).shape == (2, 32)
