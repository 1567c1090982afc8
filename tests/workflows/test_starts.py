"""Runs that start from another model's weights, or learn from its outputs."""

import random

import jax
import numpy as np
import pytest
import torch
import transformers

import bertjax as bj
from bertjax.config.schema import TaskConfig
from bertjax.config.settings import FinetuneSettings
from bertjax.data.finetuning.examples import Example
from bertjax.objectives.batches import Rows
from bertjax.objectives.distillation import Student
from bertjax.objectives.job import Pretraining
from bertjax.tasks.catalog import task_for
from bertjax.tasks.span import Answer
from bertjax.tasks.tagging import Entity
from bertjax.tasks.teaching import TEACHING
from bertjax.weights import weights_of
from bertjax.workflows.teachers import TaskTeacher
from tests.helpers import (
    SMALL_RUN,
    WORDS,
    assert_trees_close,
    cut_back,
    lively_bert,
    lively_network,
    toy_sentence,
    toy_tokenizer,
    trained_tokenizer,
    weights,
)

UNMOVED = {"steps": 1, "seq_len": 32, "batch_size": 2, "lr": 1e-9}
TABLE = "encoder.embeddings.tokens"


def test_init_moves_to_another_vocabulary_and_depth(corpus, tmp_path):
    start = lively_bert()
    with pytest.raises(bj.UsageError, match="another vocabulary"):
        bj.pretrain(corpus, out=tmp_path, init=start, **UNMOVED)
    moved = bj.pretrain(corpus, out=tmp_path, init=start, new_vocabulary=True, layers=2, **UNMOVED)
    old, new = weights(start), weights(tmp_path)
    assert moved.tokenizer == corpus.tokenizer and len(new[TABLE]) == len(corpus.tokenizer)
    for token in "bada", "[MASK]":
        expected = old[TABLE][start.tokenizer.ids[token]]
        np.testing.assert_allclose(new[TABLE][corpus.tokenizer.ids[token]], expected, atol=1e-6)
    np.testing.assert_allclose(
        new["encoder.layers.1.up.kernel"], old["encoder.layers.0.up.kernel"], atol=1e-6
    )
    assert_trees_close(weights(bj.pretrain(corpus, out=tmp_path)), new, 0)


def test_the_taught_loss_is_half_the_true_words_and_half_the_teachers(corpus):
    student, teacher = (
        lively_network(bj.model_config(vocab_size=len(corpus.tokenizer), layers=1, width=width), ["mlm"])
        for width in (16, 32)
    )
    rows = Rows(corpus.train, corpus.tokenizer, bj.RowConfig("mlm", 16))
    batch, job = rows.batch(range(2)), Pretraining(rows, 2)
    positions, labels, _ = batch.targets["mlm"]

    @jax.jit
    def outputs():
        taught = job.measure(Student(student, teacher), batch, (0, 0, np.arange(2)))["mlm"]["loss"]
        noise = bj.Noise.for_step(0, 0, np.arange(2))
        return (
            taught,
            student(batch.inputs, {"mlm": positions}, noise),
            teacher(batch.inputs, {"mlm": positions}),
        )

    loss, own, theirs = jax.tree.map(lambda array: torch.tensor(np.array(array)), outputs())
    wanted = (theirs["mlm"].softmax(-1) + torch.eye(len(corpus.tokenizer))[labels]) / 2
    expected = torch.nn.functional.cross_entropy(own["mlm"].mT, wanted.mT, reduction="none")
    np.testing.assert_allclose(loss, expected, 1e-4)


@pytest.mark.slow
def test_a_taught_run_saves_only_the_student_and_resumes_only_with_its_teacher(run, corpus, tmp_path):
    settings = SMALL_RUN | {"width": 16, "recipe": "fast", "diagnostics": True}
    taught = bj.pretrain(corpus, out=tmp_path / "whole", teacher=run, **settings)
    taught.export_hf(tmp_path / "hf")
    _, found = transformers.BertForPreTraining.from_pretrained(tmp_path / "hf", output_loading_info=True)
    assert not any(found.values())
    folder = cut_back(tmp_path / "whole", tmp_path / "cut", 15)
    with pytest.raises(bj.UsageError, match="started with --teacher"):
        bj.pretrain(corpus, out=folder)
    assert_trees_close(weights(bj.pretrain(corpus, out=folder, teacher=run)), weights(taught), 0)


def test_a_pretraining_teacher_must_predict_words_in_the_corpuss_vocabulary(run, corpus, tmp_path):
    headless = bj.Bert(lively_network(bj.load(run).config, []), corpus.tokenizer)
    for teacher, message in (lively_bert(), "another vocabulary"), (headless, "no masked-word head"):
        with pytest.raises(bj.UsageError, match=message):
            bj.pretrain(corpus, out=tmp_path, teacher=teacher, **SMALL_RUN)


def texts(count, seed):
    rng = random.Random(seed)
    return [toy_sentence(rng, 3, 6) for _ in range(count)]


@pytest.mark.slow
def test_a_student_with_another_tokenizer_learns_its_teachers_rule_from_unlabelled_text(tmp_path, messages):
    quick = {"task": "classify", "batch_size": 16, "lr": 0.01, "precision": "float32"}
    marked = [f"{text} {WORDS[n % 20]} {'yz'[n % 2]}" for n, text in enumerate(texts(400, 0))]
    named = [{"text": text, "label": "good" if text[-1] == "y" else "bad"} for text in marked]
    teacher = bj.finetune(lively_bert(), train=named[:300], dev=named[300:], out=tmp_path / "t", **quick)
    numbered = [{"text": row["text"], "label": int(row["label"] == "bad")} for row in named]
    tokenizer = trained_tokenizer(marked, 60)
    config = bj.model_config(vocab_size=len(tokenizer), layers=2, width=16, heads=2)
    student = bj.Bert(lively_network(config, []), tokenizer)
    data = {"train": numbered[:4], "dev": numbered[300:], "out": tmp_path / "s", "layers": 1} | quick

    taught = bj.finetune(student, teacher=teacher, unlabelled=[*marked[4:310], ""], **data)
    assert taught.summary["accuracy"] > 0.95 and taught.config.layers == 1
    log = messages()
    assert "good as 0, bad as 1" in log and "Left out 10 unlabelled" in log
    with pytest.raises(bj.UsageError, match="other --unlabelled text"):
        bj.finetune(student, teacher=teacher, unlabelled=marked[5:300], **data)
    with pytest.raises(bj.UsageError, match="started with --teacher"):
        bj.finetune(student, **data)
    with pytest.raises(bj.UsageError, match="has not been fine-tuned"):
        bj.finetune(student, teacher=student, **data | {"out": tmp_path / "other"})
    assert weights_of(bj.load(tmp_path / "s").network).keys() == weights_of(taught.network).keys()


def taught_units(theirs, ours, examples):
    teacher, task = lively_bert(theirs), task_for(ours, toy_tokenizer())
    settings = FinetuneSettings(precision="float32")
    return teacher, TaskTeacher(teacher, []).units(task, teacher.config, examples, settings)


@pytest.mark.parametrize("kind", ["classify", "multilabel"])
def test_a_teachers_probabilities_go_to_the_labels_of_the_same_names(kind):
    theirs, ours = (TaskConfig(kind, 32, labels=tuple(names), pair=False) for names in ("CAB", "abc"))
    teacher, (unit,) = taught_units(theirs, ours, [Example("", ("bada kile",), "a")])
    scores = teacher.predict(["bada kile"], all_scores=True)[0]["scores"]
    found = np.bincount(unit.labels, unit.weights) if kind == "classify" else unit.labels[0]
    np.testing.assert_allclose(found, [scores[name] for name in "ABC"], 1e-5)


def test_a_teachers_choices_weigh_the_students():
    config, row = TaskConfig("choice", 32), {"question": "bada", "choices": ["kile", "moni", "supo"]}
    teacher, (unit,) = taught_units(config, config, [Example("", ("bada", *row["choices"]), 0)])
    np.testing.assert_allclose(unit.weights, teacher.predict([row], all_scores=True)[0]["scores"], 1e-5)


def teaching(kind, ours=(), theirs=(), labels=(), said=()):
    task = task_for(TaskConfig(kind, 32, labels=ours), toy_tokenizer())
    return TEACHING[kind](task, theirs, [Example("", ("",), label) for label in labels], list(said))


def test_a_teachers_values_are_put_in_the_labels_units():
    stars = [{"value": value} for value in (1, 3, 5)]
    assert teaching("regress", labels=[0, 0.5, 1], said=stars).label({"value": 4}) == pytest.approx(0.75)
    with pytest.raises(bj.UsageError, match="do not rise"):
        teaching("regress", labels=[1, 0.5, 0], said=stars)


def test_a_teachers_entities_count_only_if_the_student_has_their_type():
    people, both = ("O", "B-per", "I-per"), ("O", "B-PER", "I-PER", "B-LOC", "I-LOC")
    found = {"entities": [{"start": 0, "end": 4, "label": "PER"}, {"start": 5, "end": 9, "label": "LOC"}]}
    assert teaching("ner", people, both).label(found) == (Entity(0, 4, "PER"),)
    with pytest.raises(bj.UsageError, match="not those of the training data"):
        teaching("ner", both, people)


def test_a_teachers_answer_keeps_its_place_and_may_be_none():
    answers = teaching("squad")
    assert answers.label({"answer": "kile", "start": 5}) == (Answer("kile", 5),)
    assert answers.label({"answer": "", "start": None}) == ()
