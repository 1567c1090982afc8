"""The commands on encoders that are not BERT."""

import random

import numpy as np
import pytest
import torch
import transformers

import bertjax as bj
from tests.helpers import SMALL_RUN, assert_trees_close, cut_back, their_toy, toy_sentence, weights

TEXTS = ["bada kile, moni", "suru " * 20]
SHORT_RUN = {"steps": 2, "seq_len": 32, "batch_size": 4, "eval_rows": 4}
LEARNING_RUN = SMALL_RUN | {"layers": 2, "steps": 200, "save_every": 100, "lr": 0.01, "dropout": 0}
WITH_CONTEXT = np.log(20) - 1
"""The toy language's 20 words are equally common, so a loss below this needs their neighbours."""


def loaded_whole(folder, family, kind):
    its_class = getattr(transformers, f"AutoModelFor{kind}")
    model, report = its_class.from_pretrained(folder, output_loading_info=True)
    assert model.config.model_type == family and not any(report.values())
    return model


def records(task):
    rng = random.Random(0)

    def record(label):
        text, other = toy_sentence(rng, 4, 9), toy_sentence(rng)
        return {
            "classify": {"text": text, "text_pair": other, "label": label},
            "choice": {"question": text, "choices": [other, "kida"], "label": label},
            "squad": {
                "question": other,
                "context": text,
                "answers": [{"text": text[5:9], "answer_start": 5}],
            },
        }[task]

    return [record(number % 2) for number in range(12)]


def test_a_new_modernbert_learns_resumes_and_is_the_same_in_transformers(corpus, tmp_path):
    bert = bj.pretrain(corpus, out=tmp_path / "run", family="modernbert", **LEARNING_RUN)
    assert bert.summary["mlm_loss"] < WITH_CONTEXT
    resumed = bj.pretrain(corpus, out=cut_back(tmp_path / "run", tmp_path / "cut", 100))
    assert_trees_close(weights(resumed), weights(bert), 0)

    bj.load(tmp_path / "run").export_hf(tmp_path / "hf")
    theirs = transformers.pipeline("fill-mask", str(tmp_path / "hf"), device="cpu")
    assert type(theirs.model) is transformers.ModernBertForMaskedLM
    scores = ([guess["score"] for guess in fill("bada [MASK] bani.")] for fill in (bert.fill_mask, theirs))
    np.testing.assert_allclose(*scores, atol=1e-4)


@pytest.mark.parametrize("size", ["tiny", "mini", "small", "medium", "base", "large"])
def test_a_new_modernbert_has_about_the_weights_of_the_bert_of_its_size(size):
    modern, bert = (bj.plan(size=size, family=family)["parameters"] for family in ("modernbert", "bert"))
    assert modern == pytest.approx(bert, rel=0.04) and modern != bert


def test_init_keeps_its_family(corpus, tmp_path):
    with pytest.raises(bj.UsageError, match="is a distilbert, not a modernbert"):
        bj.pretrain(
            corpus, init=their_toy("distilbert", "", tmp_path / "a"), family="modernbert", out=tmp_path / "b"
        )


@pytest.mark.slow
def test_electras_discriminator_is_pretrained_further_through_its_narrow_embeddings(toy_file, tmp_path):
    start = their_toy("electra", "PreTraining", tmp_path / "start")
    adapted = bj.pretrain(toy_file, init=start, out=tmp_path / "adapted", **SHORT_RUN)
    assert bj.plan(init=start, **SHORT_RUN)["parameters"] == adapted.parameters
    adapted.export_hf(tmp_path / "hf")
    loaded_whole(tmp_path / "hf", "electra", "MaskedLM")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "task", "kind"),
    [
        ("roberta", "squad", "QuestionAnswering"),
        ("distilbert", "choice", "MultipleChoice"),
        ("modernbert", "classify", "SequenceClassification"),
    ],
)
def test_a_model_is_fine_tuned_scored_and_exported_to_its_own_class(tmp_path, family, task, kind):
    start, data = their_toy(family, "MaskedLM", tmp_path / "start"), records(task)
    run = {"train": data[:8], "dev": data[8:], "epochs": 1, "max_len": 64, "out": tmp_path / "tuned"}
    summary = bj.finetune(start, task=task, **run).summary
    tuned = bj.load(tmp_path / "tuned")
    scores = bj.evaluate(tuned, data[8:])
    assert scores == {"examples": 4} | {name: summary[name] for name in scores.keys() - {"examples"}}

    tuned.export_hf(tmp_path / "hf")
    model = loaded_whole(tmp_path / "hf", family, kind)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    encoded = tokenizer(TEXTS, padding=True, return_tensors="pt")
    with torch.no_grad():
        states, mask = model.base_model(**encoded)[0], encoded["attention_mask"][..., None]
    np.testing.assert_allclose(tuned.embed(TEXTS), (states * mask).sum(1) / mask.sum(1), atol=1e-4)
    if family == "modernbert":  # Its head starts from the masked-word head, and has taken one small step.
        theirs = transformers.AutoModelForSequenceClassification.from_pretrained(start).head
        torch.testing.assert_close(model.head.state_dict(), theirs.state_dict(), rtol=0, atol=0.01)


@pytest.mark.slow
def test_a_study_trains_a_modernbert_with_the_fast_recipe(corpus, tmp_path):
    arms = {"modern": {"family": "modernbert", "recipe": "fast", "diagnostics": True}}
    bj.ablate(arms, corpus, out=tmp_path, seeds=1, **LEARNING_RUN)
    bert = bj.load(tmp_path / "runs/modern/seed-0/pretraining")
    assert bert.config.family == "modernbert" and bj.evaluate(bert, corpus)["mlm_loss"] < WITH_CONTEXT
