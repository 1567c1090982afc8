"""Each notebook runs whole in a kernel, small, on made-up files in the formats of those that it downloads."""

import json
import random
import tarfile
from pathlib import Path

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient
from scipy.io import wavfile

import bertjax as bj
from tests.helpers import TINY_HUB_MODEL

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"


def executed(name, folder, **parameters):
    """The outputs of all cells."""
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4)
    (cell,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    assert all(f"{parameter} = " in cell.source for parameter in parameters)
    cell.source += "".join(f"\n{name} = {value!r}" for name, value in parameters.items())
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": folder}}).execute()
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def shown(outputs, kind):
    return [output.data[kind] for output in outputs if kind in output.get("data", ())]


@pytest.mark.slow
def test_pretrain_shows_a_live_plot_in_place_of_lines(toy_file, tmp_path):
    outputs = executed("pretrain", tmp_path, TEXT=str(toy_file), STEPS=20)
    assert len(shown(outputs, "image/png")) == 1 and "mlm_loss" in shown(outputs, "text/html")[0]
    assert not any("tokens/s" in output.get("text", "") for output in outputs)


@pytest.mark.slow
def test_finetune(hub, tmp_path):
    lines = [f"{n} {word} film,{word}" for n in range(20) for word in ("good", "bad")]
    (tmp_path / "train.csv").write_text("\n".join(["text,label", *lines]))
    executed("finetune", tmp_path, MODEL=hub(TINY_HUB_MODEL), TRAIN="train.csv")
    assert bj.load(tmp_path / "runs/finetune/reviews/exported").task.labels == ("bad", "good")


@pytest.mark.slow
def test_search(hub, tmp_path):
    lines = [f"Who has number {n}?,The {word} has number {n}." for n in range(15) for word in ("cat", "dog")]
    (tmp_path / "pairs.csv").write_text("\n".join(["question,passage", *lines]))
    models = dict.fromkeys(("MODEL", "RERANKER"), hub(TINY_HUB_MODEL))
    outputs = executed("search", tmp_path, TABLE="pairs.csv", QUESTION="The dog has number 7.", **models)
    assert shown(outputs, "text/plain")[-2].startswith("['The dog has number 7.'")


@pytest.mark.slow
def test_activation(toy_file, tmp_path):
    (page,) = shown(executed("activation", tmp_path, TEXT=str(toy_file), STEPS=5, SEEDS=1), "text/html")
    assert "squared_relu" in page and "How often units are active" in page


@pytest.mark.slow
def test_japanese(tmp_path):
    rng, places = random.Random(0), ["東京", "京都", "大阪", "奈良"]
    texts = [f"{rng.choice(places)}で{n}匹の犬が走っています。" for n in range(60)]
    entities = [
        {"text": text, "entities": [{"name": text[:2], "span": [0, 2], "type": "地名"}]} for text in texts
    ]
    pairs = [{"sentence1": a, "sentence2": rng.choice(texts), "label": rng.choice("ab")} for a in texts]
    (tmp_path / "ner.json").write_text(json.dumps(entities))
    (tmp_path / "nli.json").write_text("\n".join(map(json.dumps, pairs)))
    files = {"ENTITIES": (tmp_path / "ner.json").as_uri(), "PAIRS": (tmp_path / "nli.json").as_uri()}
    executed("japanese", tmp_path, STEPS=5, EPOCHS=1, **files)
    assert "B-地名" in bj.load(tmp_path / "runs/japanese/entities").task.labels


@pytest.mark.slow
def test_acoustic_tells_ten_tones_apart(tmp_path):
    rng = np.random.default_rng(0)
    with tarfile.open(tmp_path / "clips.tar.gz", "w:gz") as archive:
        for digit, take in np.ndindex(10, 8):
            tone = 3000 * np.sin(np.arange(1000) * (digit + 1) / 4) + rng.normal(0, 100, 1000)
            wavfile.write(tmp_path / "clip.wav", 8000, tone.astype(np.int16))
            archive.add(tmp_path / "clip.wav", f"top/recordings/{digit}_tone_{take}.wav")
    small = {"DEPTHS": (2,), "UNITS": 32, "STEPS": 100, "SEEDS": 1}
    outputs = executed("acoustic", tmp_path, CLIPS=(tmp_path / "clips.tar.gz").as_uri(), **small)
    assert "How often units are active" in shown(outputs, "text/html")[0]
    assert [arm["clip_error"] for arm in bj.compare(list((tmp_path / "runs/acoustic").iterdir())).arms] == [
        0
    ] * 3
