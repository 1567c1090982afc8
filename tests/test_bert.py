import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import nnx

import bertjax as bj
from bertjax.config.schema import TaskConfig
from bertjax.weights import weights_of
from tests.helpers import files_of, lively_bert


@pytest.mark.parametrize(
    ("text", "message"),
    [("no mask", r"no \[MASK\]"), ("bada " * 600 + "[MASK]", "takes 512"), (["[MASK]"], "one text")],
    ids=["no mask", "too long", "a list"],
)
def test_fill_mask_refuses_what_it_cannot_fill(run, text, message):
    with pytest.raises(bj.UsageError, match=message):
        bj.load(run).fill_mask(text)


def test_export_overwrites_nothing(run):
    before = files_of(run)
    with pytest.raises(bj.UsageError, match="already exists"):
        bj.load(run).export_hf(run)
    assert files_of(run) == before


def test_what_is_not_a_model_is_named(run, corpus, tmp_path, monkeypatch):
    (tmp_path / "runs").mkdir()
    monkeypatch.chdir(tmp_path)
    for model, message in (
        ("runs/tinny", "does not exist"),
        (corpus.path, "not a model"),
        (run / "run.json", "a file"),
    ):
        with pytest.raises(bj.UsageError, match=message):
            bj.load(model)


def test_a_damaged_checkpoint_is_named_and_the_one_before_it_still_loads(run, tmp_path, messages):
    folder = shutil.copytree(run, tmp_path / "run")
    shutil.rmtree(folder / "checkpoints/20/weights/ocdbt.process_0")
    with pytest.raises(bj.UsageError, match="checkpoints/20 is damaged"):
        bj.load(folder)
    shutil.move(folder / "checkpoints/20", tmp_path)
    bj.load(folder)
    assert "after step 15 of 20" in messages()


def test_texts_of_new_lengths_compile_only_a_few_shapes(run, caplog):
    pretrained, tuned = bj.load(run), lively_bert(TaskConfig("classify", 64, labels=("a", "b")))
    with jax.log_compiles():
        for words in range(1, 60):
            tuned.predict(["bada " * words])
            tuned.embed(["bada " * words] * (words % 3 + 1))
            assert len(pretrained.fill_mask("kile " * words + "[MASK] " * (words % 3 + 2))) == words % 3 + 2
    assert 3 <= caplog.text.count("Finished XLA compilation") <= 9


def test_loading_hides_no_other_codes_errors(run):
    script = f"""
import sys, bertjax
class Other:
    def __del__(self):
        raise RuntimeError("Event loop is closed")
bertjax.load({str(run)!r})
assert sys.unraisablehook is sys.__unraisablehook__
with bertjax.training.quiet.quietly():
    Other()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "Event loop is closed" in result.stderr


@pytest.mark.parametrize("max_len", [None, 9])
def test_inputs_are_those_of_transformers(tmp_path, max_len):
    from transformers import AutoTokenizer

    bert = lively_bert()
    bert.export_hf(tmp_path)
    length = (
        {"padding": "max_length", "max_length": max_len, "truncation": True} if max_len else {"padding": True}
    )
    for texts in ["bada", "Kile, moni supo? " * 3, ""], [("bada kile " * 4, "moni"), ("x", "y z " * 5)]:
        ours, theirs = bert.inputs(texts, max_len), AutoTokenizer.from_pretrained(tmp_path)(texts, **length)
        assert ours.token_ids.tolist() == theirs["input_ids"]
        assert ours.type_ids.tolist() == theirs["token_type_ids"]
        assert ours.sequence_ids.tolist() == theirs["attention_mask"]


def test_a_replaced_weight_or_layer_is_used_and_stored(tmp_path):
    bert = lively_bert(layers=2)
    encoder, seen = bert.network.encoder, [bert.embed(["bada"])]

    def assert_changed_and_stored():
        seen.append(bert.embed(["bada"]))
        bert.export_hf(folder := tmp_path / str(len(seen)))
        assert not np.allclose(seen[-1], seen[-2], atol=1e-3)
        np.testing.assert_allclose(seen[-1], bj.load(folder).embed(["bada"]), atol=1e-5)
        assert weights_of(bert.network).keys() >= {"encoder.layers.0.down.weight"}

    encoder.layers[0].down.kernel = nnx.Param(encoder.layers[0].down.kernel[...] * 2)
    assert_changed_and_stored()
    encoder.layers[0].down.kernel = -np.asarray(encoder.layers[0].down.kernel[...])
    assert_changed_and_stored()
    encoder.layers[1] = nnx.clone(encoder.layers[0])
    assert_changed_and_stored()
