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
            "ner": {"text": text, "entities": [(5, 9, "PER")]},
        }[task]

    return [record(number % 2) for number in range(12)]


@pytest.mark.parametrize("recipe", ["standard", pytest.param("fast", marks=pytest.mark.slow)])
def test_a_new_modernbert_learns_resumes_and_is_the_same_in_transformers(corpus, tmp_path, recipe):
    settings = SMALL_RUN | {"layers": 2, "steps": 60, "save_every": 30, "lr": 0.01, "recipe": recipe}
    bert = bj.pretrain(corpus, out=tmp_path / "run", family="modernbert", **settings)
    # The toy language's words are equally common, so a loss below this needs their neighbours.
    assert bert.summary["mlm_loss"] < np.log(20) - 1
    resumed = bj.pretrain(corpus, out=cut_back(tmp_path / "run", tmp_path / "cut", 30))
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
@pytest.mark.parametrize(
    ("family", "task", "kind"),
    [
        ("roberta", "squad", "QuestionAnswering"),
        ("xlm-roberta", "ner", "TokenClassification"),
        ("distilbert", "choice", "MultipleChoice"),
        ("electra", "classify", "SequenceClassification"),
        ("modernbert", "classify", "SequenceClassification"),
    ],
)
def test_a_model_goes_from_more_pretraining_through_a_task_to_its_own_class(
    toy_file, tmp_path, family, task, kind
):
    start = their_toy(family, "PreTraining" if family == "electra" else "MaskedLM", tmp_path / "start")
    adapted = bj.pretrain(toy_file, init=start, out=tmp_path / "adapted", **SHORT_RUN)
    assert bj.plan(init=start, **SHORT_RUN)["parameters"] == adapted.parameters

    data = records(task)
    run = {"train": data[:8], "dev": data[8:], "epochs": 1, "max_len": 64, "out": tmp_path / "tuned"}
    summary = bj.finetune(tmp_path / "adapted", task=task, **run).summary
    tuned = bj.load(tmp_path / "tuned")
    scores = bj.evaluate(tuned, data[8:])
    assert scores == {"examples": 4} | {name: summary[name] for name in scores.keys() - {"examples"}}

    tuned.export_hf(tmp_path / "hf")
    model, report = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(
        tmp_path / "hf", output_loading_info=True
    )
    assert model.config.model_type == family and not any(report.values())
    encoded = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")(
        TEXTS, padding=True, return_tensors="pt"
    )
    with torch.no_grad():
        states, mask = model.base_model(**encoded)[0], encoded["attention_mask"][..., None]
    np.testing.assert_allclose(tuned.embed(TEXTS), (states * mask).sum(1) / mask.sum(1), atol=1e-4)


def test_modernberts_task_heads_start_from_its_masked_word_head_as_in_transformers(tmp_path):
    start, data = their_toy("modernbert", "MaskedLM", tmp_path / "start"), records("ner")
    tuned = bj.finetune(start, task="ner", train=data, epochs=1, lr=1e-9, max_len=32, out=tmp_path / "tuned")
    theirs = transformers.AutoModelForTokenClassification.from_pretrained(start).head
    np.testing.assert_allclose(
        weights(tuned)["heads.tag.transform.dense.kernel"], theirs.dense.weight.detach().T, atol=1e-6
    )


@pytest.mark.slow
def test_a_study_compares_families(corpus, tmp_path):
    arms = {"bert": {"objective": "mlm"}, "modern": {"family": "modernbert", "diagnostics": True}}
    bj.ablate(arms, corpus, out=tmp_path, seeds=1, layers=1, width=16, **SHORT_RUN)
    families = [bj.load(tmp_path / f"runs/{arm}/seed-0/pretraining").config.family for arm in arms]
    assert families == ["bert", "modernbert"] and "modern" in (tmp_path / "report.html").read_text()
