"""What each format version stored must open in every later release. Never change a folder in stored/.

For a new format version, run this file as a module with the new folder's path.
"""

import json
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest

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
    corpus, tuned = bj.Corpus(folder / "corpus"), (bj.load(folder / each) for each in ("tuned", "export"))
    return {
        "tokens": corpus.valid.document(0).tolist(),
        "vectors": bj.load(folder / "run").embed(["bada kile."]).ravel().tolist(),
        "scores": [each.predict(["bada"], all_scores=True)[0]["scores"]["ki"] for each in tuned],
        "study": [each["mlm_loss"] for each in bj.compare(folder / "study").arms],
    }


def resumed(run, corpus):
    return bj.pretrain(corpus, out=run, **RUN).summary["mlm_loss"]


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda each: each.name)
def test_a_corpus_runs_a_study_and_an_export_give_what_they_gave(folder, tmp_path):
    expected = json.loads((folder / "expected.json").read_text())
    found = observed(folder) | {
        "resumed": resumed(shutil.copytree(folder / "run", tmp_path / "run"), folder / "corpus")
    }
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-3, err_msg=name)


def store(folder, scratch):
    corpus = bj.prepare(toy_text(40).split("\n\n"), out=folder / "corpus")
    bert = bj.pretrain(corpus, out=scratch, **RUN, save_every=2)
    (cut_back(scratch, folder / "run", 2) / "result.json").unlink()
    tuned = bj.finetune(bert, task="classify", train=EXAMPLES, dev=EXAMPLES, out=folder / "tuned", lr=0.05)
    tuned.export_hf(folder / "export")
    bj.ablate({"a": {}}, corpus, out=folder / "study", seeds=1, **RUN)
    checkpoint.discard(folder / "study/runs/a/seed-0/pretraining")
    for each in [*folder.rglob("tensorboard"), *folder.rglob(".lock"), folder / "study/report.html"]:
        shutil.rmtree(each) if each.is_dir() else each.unlink()
    for each in folder.rglob("commit_success.txt"):  # It names the path that it was written at.
        each.write_text("")
    (folder / "expected.json").write_text(
        json.dumps(observed(folder) | {"resumed": bert.summary["mlm_loss"]})
    )


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        store(Path(sys.argv[1]), Path(scratch))
