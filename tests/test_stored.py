"""What each format version stored must open in every later release. Never change a folder in stored/.

For a new format version, run this file as a module with the new folder's path.
"""

import json
import shutil
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import transformers

import bertjax as bj
from bertjax.training import checkpoint
from tests.helpers import cut_back, toy_text

VERSIONS = sorted((Path(__file__).parent / "stored").iterdir())
RUN = {
    "layers": 1,
    "width": 8,
    "seq_len": 16,
    "batch_size": 4,
    "steps": 4,
    "lr": 0.05,
    "precision": "float32",
}
EXAMPLES = [
    {"text": text, "label": text[:2]} for text in ("bada kile", "kile moni", "bale supo", "kiru bada")
]


def observed(folder):
    corpus, tuned = bj.Corpus(folder / "corpus"), (bj.load(folder / name) for name in ("tuned", "export"))
    return {
        "tokens": corpus.valid.document(0).tolist(),
        "vectors": bj.load(folder / "run").embed(["bada kile."]).ravel().tolist(),
        "scores": [model.predict(["bada"], all_scores=True)[0]["scores"]["ki"] for model in tuned],
        "study": [arm["mlm_loss"] for arm in bj.compare(folder / "study").arms],
    }


def resumed(run, corpus):
    return bj.pretrain(corpus, out=run, **RUN).summary["mlm_loss"]


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_a_corpus_runs_a_study_and_an_export_give_what_they_gave(folder, tmp_path):
    expected = json.loads((folder / "expected.json").read_text())
    found = observed(folder) | {
        "resumed": resumed(shutil.copytree(folder / "run", tmp_path / "run"), folder / "corpus")
    }
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-3, err_msg=name)


UNFINISHED = Path(__file__).parent / "unfinished/format-1"
"""Runs of the first release, stopped half way, with what that release made of them in the end.

Their tables have all that is now read otherwise: dev rows among the training rows, the label -, and [SEP].
"""


@pytest.fixture
def unfinished(tmp_path):
    return shutil.copytree(UNFINISHED, tmp_path / "copy"), json.loads(
        (UNFINISHED / "expected.json").read_text()
    )


def test_a_stored_run_on_raw_text_resumes_with_no_setting_stated(unfinished):
    folder, expected = unfinished
    bert = bj.pretrain(folder / "text.txt", out=folder / "fast", precision="float32")
    assert bert.summary["mlm_loss"] == pytest.approx(expected["fast"], abs=1e-3)


@pytest.mark.parametrize(("name", "dev"), [("given", "dev.csv"), ("split", None)])
def test_a_stored_fine_tuning_resumes_on_the_examples_that_it_had(unfinished, name, dev):
    folder, expected = unfinished
    data = {"train": folder / "train.csv", "dev": dev and folder / dev}
    tuned = bj.finetune(
        VERSIONS[0] / "export", task="classify", out=folder / name, precision="float32", **data
    )
    tuned.export_hf(folder / "export")
    theirs = transformers.pipeline("text-classification", str(folder / "export"), top_k=None, device="cpu")
    scores = [
        model.predict(["bada [SEP] kile"], all_scores=True)[0]["scores"]
        for model in (tuned, bj.load(folder / name))
    ]
    scores.append({guess["label"]: guess["score"] for guess in theirs(["bada [SEP] kile"])[0]})
    assert [score["-"] for score in scores] == pytest.approx([expected[name]] * 3, abs=1e-4)


@pytest.mark.slow
def test_a_stored_study_takes_another_seed_with_no_setting_stated(unfinished):
    folder, expected = unfinished
    tasks = {"toy": {"train": folder / "train.csv", "dev": folder / "dev.csv"}}
    again = partial(
        bj.ablate, corpus=VERSIONS[0] / "corpus", out=folder / "study", tasks=tasks, precision="float32"
    )
    (arm,) = again({"a": {}}, seeds=2).arms
    assert [arm["mlm_loss"], arm["toy_accuracy"]] == pytest.approx(expected["study"], abs=1e-3)
    with pytest.raises(bj.UsageError, match="layers=1, not 2"):
        again({"a": {}, "new": {}})


def store(folder, scratch):
    corpus = bj.prepare(toy_text(40).split("\n\n"), out=folder / "corpus")
    bert = bj.pretrain(corpus, out=scratch, **RUN, save_every=2)
    (cut_back(scratch, folder / "run", 2) / "result.json").unlink()
    tuned = bj.finetune(
        bert, task="classify", train=EXAMPLES, dev=EXAMPLES, out=folder / "tuned", lr=0.05, keep_overlap=True
    )
    tuned.export_hf(folder / "export")
    bj.ablate({"a": {}}, corpus, out=folder / "study", seeds=1, **RUN)
    checkpoint.discard(folder / "study/runs/a/seed-0/pretraining")
    for extra in [*folder.rglob("tensorboard"), *folder.rglob(".lock"), folder / "study/report.html"]:
        shutil.rmtree(extra) if extra.is_dir() else extra.unlink()
    for path in folder.rglob("commit_success.txt"):  # It names the path that it was written at.
        path.write_text("")
    (folder / "expected.json").write_text(
        json.dumps(observed(folder) | {"resumed": bert.summary["mlm_loss"]})
    )


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        store(Path(sys.argv[1]), Path(scratch))
