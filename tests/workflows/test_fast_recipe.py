import json

import numpy as np
import pytest
import torch
import transformers

import bertjax as bj
from bertjax.training.reporting.metrics import read_records
from tests.helpers import SMALL_RUN, WORDS, assert_trees_close, cut_back, finish, flags, hosts, weights

FAST = SMALL_RUN | {"recipe": "fast", "layers": 2, "width": 64, "candidates": 24, "precision": "float32"}
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def fast_run(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fast")
    bj.pretrain(corpus, out=folder, **FAST | {"steps": 300, "save_every": 250})
    return folder


def test_a_short_run_gives_a_plain_bert_that_knows_the_language(fast_run, tmp_path):
    bj.load(fast_run).export_hf(tmp_path / "hf")
    model, found = transformers.BertForPreTraining.from_pretrained(tmp_path / "hf", output_loading_info=True)
    assert not any(found.values())
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    for first in range(0, 15, 3):
        words = WORDS[first : first + 5]
        inputs = tokenizer(" ".join([*words[:2], "[MASK]", *words[3:]]), return_tensors="pt")
        with torch.no_grad():
            assert tokenizer.decode(model(**inputs).prediction_logits[0, 3].argmax()) == words[2]


def test_drills_are_learnt_and_leave_the_held_out_scores_as_any_other_runs(fast_run, corpus):
    records = read_records(fast_run)
    assert records[-1]["train_drill_matches_loss"] < 0.85 * records[0]["train_drill_matches_loss"]
    scores = bj.evaluate(fast_run, corpus)
    assert not any("drill" in name for name in scores)
    assert scores["mlm_loss"] == pytest.approx(records[-1]["mlm_loss"], abs=0.1)
    with pytest.raises(bj.UsageError, match="--drills needs pairs"):
        bj.plan(drills=True, objective="mlm")


def test_it_resumes_to_the_same_bits_and_not_as_the_other_recipe(fast_run, corpus, tmp_path):
    folder, settings = cut_back(fast_run, tmp_path / "run", 250), FAST | {"steps": 300}
    with pytest.raises(bj.UsageError, match="recipe=fast, not paper"):
        bj.pretrain(corpus, out=folder, **settings | {"recipe": "paper"})
    assert_trees_close(weights(bj.pretrain(corpus, out=folder, **settings)), weights(fast_run), 0)


def test_init_keeps_the_weights_as_they_are(run, corpus, tmp_path):
    bert = bj.pretrain(
        corpus, out=tmp_path, init=run, recipe="fast", steps=1, seq_len=32, batch_size=2, lr=1e-9
    )
    assert_trees_close(weights(bert), weights(run), 1e-7)
    assert bert.config.attention_dropout == 0


@slow
def test_two_hosts_with_fsdp_give_the_run_of_one(corpus, tmp_path):
    settings = FAST | {"steps": 6, "log_every": 1}
    bj.pretrain(corpus, out=tmp_path / "one", **settings)
    sharded = flags(settings | {"fsdp": 2, "accumulate": 2, "out": tmp_path / "two"})
    with hosts(2, "pretrain", corpus.path, *sharded, devices=2) as processes:
        _, logs = zip(*map(finish, processes), strict=True)
    assert "remat" not in logs[0]  # XLA's warning that it had to copy an array to all devices.
    curves = [[record["train_loss"] for record in read_records(tmp_path / name)] for name in ("one", "two")]
    np.testing.assert_allclose(*curves, atol=1e-4)
    assert_trees_close(weights(tmp_path / "two"), weights(tmp_path / "one"), 1e-3)


@slow
@pytest.mark.parametrize(
    "changes",
    [
        {"objective": "ltr", "activation": "leaky_relu"},
        {"objective": "mlm", "activation": "sigmoid", "seq_len": 512, "batch_size": 2},
        {"activation": "tanh", "layers": 13, "width": 32, "phase2_seq_len": 64},
        {"activation": "relu", "width": 30, "heads": 3, "whole_word": True},
    ],
    ids=json.dumps,
)
def test_other_objectives_activations_and_shapes_learn_too(corpus, tmp_path, changes):
    # The toy corpus is seen dozens of times, and the decay that is derived from that would set the loss.
    settings = FAST | {"steps": 300, "save_every": 300, "weight_decay": 0.05} | changes
    # Word frequency gives 3.0.
    assert bj.pretrain(corpus, out=tmp_path, **settings).summary["mlm_loss"] < 2


@slow
@pytest.mark.parametrize("name", ["ja-wikipedia/valid.txt.gz", "en-wikipedia/valid"])
def test_on_real_text_it_is_far_ahead_of_the_papers_recipe(real_data, tmp_path, name):
    corpus = bj.prepare(real_data / "pretrain" / name, out=tmp_path / "corpus", vocab_size=8192)
    settings = {"steps": 300, "batch_size": 8, "objective": "mlm"}
    fast, paper = (
        bj.pretrain(corpus, out=tmp_path / recipe, recipe=recipe, **settings).summary["mlm_loss"]
        for recipe in ("fast", "paper")
    )
    assert fast < paper - 1
