"""Each task against transformers' model for it, through an export: the loss, and the predictions."""

import json
import random
import unicodedata

import jax
import numpy as np
import pytest
import torch
import transformers
from sklearn.metrics import f1_score

import bertjax as bj
from bertjax.config.schema import TaskConfig
from bertjax.config.settings import LabelSettings
from bertjax.data.finetuning.batching import Epochs
from bertjax.data.finetuning.units import lay_out
from bertjax.tasks.catalog import task_for
from bertjax.weights import weights_of
from tests.helpers import assert_trees_close, lively_bert, toy_sentence, toy_tokenizer, toy_tokenizer_of

TAGS = ("O", "B-PER", "I-PER", "B-LOC", "I-LOC")


def exported(bert, folder):
    bert.export_hf(folder)
    architecture = json.loads((folder / "config.json").read_text())["architectures"][0]
    model, report = getattr(transformers, architecture).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    again = bj.load(folder)
    assert again.config == bert.config
    if bert.task.kind != "regress":
        assert again.task == bert.task
        assert_trees_close(weights_of(again.network), weights_of(bert.network), 0)
    return model.eval().requires_grad_(False), transformers.AutoTokenizer.from_pretrained(folder)


def packed_loss(bert, records):
    task = task_for(bert.task, bert.tokenizer)
    units = [
        unit
        for encoded in task.encode(task.read_labelled(records, LabelSettings()).examples, True)
        for unit in encoded.units
    ]
    placement = Epochs(units, len(units), 1, 0, 10**6).placement(0)
    assert placement.shape.rows < len(units)
    inputs, targets = lay_out(units, placement)
    losses = jax.jit(
        lambda: task.loss(task.forward(bert.network, inputs, targets.positions), inputs, targets)
    )()
    return float(np.sum(losses * targets.weights) / targets.weights.sum())


def test_classification_of_pairs_that_are_cut_matches_transformers(tmp_path, messages):
    rng, names = random.Random(0), ("bad", "fair", "good")
    bert = lively_bert(TaskConfig("classify", 20, labels=names, pair=True))
    model, tokenizer = exported(bert, tmp_path)
    pairs = [(toy_sentence(rng, 1, 14), toy_sentence(rng, 1, 14)) for _ in range(40)]
    labels = [rng.randrange(3) for _ in pairs]
    theirs = model(
        **tokenizer(pairs, padding=True, truncation=True, return_tensors="pt"), labels=torch.tensor(labels)
    )
    ours = bert.predict(pairs, all_scores=True)
    np.testing.assert_allclose(
        [list(prediction["scores"].values()) for prediction in ours], theirs.logits.softmax(1), atol=1e-5
    )
    assert [prediction["label"] for prediction in ours] == [
        model.config.id2label[n] for n in theirs.logits.argmax(1).tolist()
    ]
    cut = sum(len(" ".join(pair).split()) > 17 for pair in pairs)
    assert f"{cut} of 40 examples were cut" in messages()
    records = [
        {"premise": a, "hypothesis": b, "label": names[n].upper()}
        for (a, b), n in zip(pairs, labels, strict=True)
    ]
    assert packed_loss(bert, records) == pytest.approx(theirs.loss.item(), abs=1e-5)


def test_regression_matches_transformers_in_the_users_units(tmp_path):
    rng, bert = random.Random(0), lively_bert(TaskConfig("regress", 20, shift=1900.0, scale=40.0))
    model, tokenizer = exported(bert, tmp_path)
    texts, years = [toy_sentence(rng) for _ in range(20)], [rng.uniform(1800, 2000) for _ in range(20)]
    theirs = model(**tokenizer(texts, padding=True, return_tensors="pt"), labels=torch.tensor(years))
    for ours in bert, bj.load(tmp_path):
        np.testing.assert_allclose(
            [found["value"] for found in ours.predict(texts)], theirs.logits[:, 0], atol=1e-2
        )
    records = [{"text": text, "value": year} for text, year in zip(texts, years, strict=True)]
    assert packed_loss(bert, records) * 40**2 == pytest.approx(theirs.loss.item(), rel=1e-4)


def test_several_labels_for_a_text_match_transformers(tmp_path):
    rng, bert = random.Random(0), lively_bert(TaskConfig("multilabel", 20, labels=("a", "b", "c")))
    model, tokenizer = exported(bert, tmp_path)
    records = [{"text": toy_sentence(rng), "labels": rng.sample("abc", n % 4)} for n in range(20)]
    wanted = torch.tensor([[float(name in record["labels"]) for name in "abc"] for record in records])
    theirs = model(
        **tokenizer([record["text"] for record in records], padding=True, return_tensors="pt"), labels=wanted
    )
    ours = [list(prediction["scores"].values()) for prediction in bert.predict(records, all_scores=True)]
    np.testing.assert_allclose(ours, theirs.logits.sigmoid(), atol=1e-5)
    assert packed_loss(bert, records) == pytest.approx(theirs.loss.item(), abs=1e-5)
    expected = {
        f"{average}_f1": f1_score(wanted, theirs.logits > 0, average=average)
        for average in ("macro", "micro")
    }
    assert bj.evaluate(bert, records) == pytest.approx({"examples": 20} | expected)


def test_a_regression_of_three_values_keeps_its_config_and_its_outputs(tmp_path):
    model, tokenizer = exported(lively_bert(TaskConfig("classify", 20, labels=("a", "b", "c"))), tmp_path)
    own = {
        "problem_type": "regression",
        "classifier_dropout": 0.3,
        "sentence_transformers": {"activation_fn": "f"},
    }
    model.config.update(own)
    del model.config.bertjax_task
    model.save_pretrained(tmp_path)
    bert = bj.load(tmp_path)
    expected = model(**tokenizer(["bada kile"], return_tensors="pt")).logits[0]
    np.testing.assert_allclose(bert.predict(["bada kile"])[0]["values"], expected, atol=1e-5)
    bert.export_hf(tmp_path / "again")
    assert own.items() <= json.loads((tmp_path / "again/config.json").read_text()).items()


def test_classifier_dropout_alone_drops_before_the_head():
    def varies(**rates):
        network = lively_bert(TaskConfig("regress", 20), dropout=0, attention_dropout=0, **rates).network
        arguments = bj.Inputs.padded(np.array([[2, 7, 3]])), {"sequence": np.array([[0]])}
        return (
            network(*arguments)["sequence"]
            != network(*arguments, bj.Noise.for_step(0, 0, np.arange(1)))["sequence"]
        )

    assert varies(head_dropout=0.5) and not varies()


def test_any_number_of_choices_matches_transformers(tmp_path):
    rng, bert = random.Random(0), lively_bert(TaskConfig("choice", 32))
    model, tokenizer = exported(bert, tmp_path)
    records = [
        {
            "question": toy_sentence(rng),
            "choices": [toy_sentence(rng, 1, 3) for _ in range(2 + n % 4)],
            "label": n % 2,
        }
        for n in range(12)
    ]
    losses = []
    for record, ours in zip(records, bert.predict(records, all_scores=True), strict=True):
        encoded = tokenizer(
            [(record["question"], choice) for choice in record["choices"]], padding=True, return_tensors="pt"
        )
        theirs = model(**{k: v[None] for k, v in encoded.items()}, labels=torch.tensor([record["label"]]))
        np.testing.assert_allclose(ours["scores"], theirs.logits[0].softmax(0), atol=1e-5)
        assert ours["label"] == theirs.logits.argmax()
        losses.append(theirs.loss)
    assert packed_loss(bert, records) == pytest.approx(np.mean(losses), abs=1e-5)


def test_answers_match_transformers(tmp_path):
    rng, bert = random.Random(0), lively_bert(TaskConfig("squad", 64, abstains=False))
    model, tokenizer = exported(bert, tmp_path)
    passages = [toy_sentence(rng, 4, 45) for _ in range(12)]
    records = [
        {
            "question": toy_sentence(rng),
            "context": passage,
            "answers": {"text": [passage[5:19]], "answer_start": [5]},
        }
        for passage in passages
    ]
    losses = []
    for record, ours in zip(records, bert.predict(records), strict=True):
        encoded = tokenizer(record["question"], record["context"], return_tensors="pt")
        first, last = (torch.tensor([encoded.char_to_token(offset, sequence_index=1)]) for offset in (5, 18))
        theirs = model(**encoded, start_positions=first, end_positions=last)
        inside = [n for n, segment in enumerate(encoded.sequence_ids()) if segment == 1]
        starts, ends = theirs.start_logits[0].tolist(), theirs.end_logits[0].tolist()
        _, start, end = max((starts[a] + ends[b], a, b) for a in inside for b in inside if 0 <= b - a < 30)
        assert (
            ours["answer"]
            == record["context"][encoded.token_to_chars(start)[0] : encoded.token_to_chars(end)[1]]
        )
        losses.append(theirs.loss)
    assert packed_loss(bert, records) == pytest.approx(np.mean(losses), abs=1e-5)


@pytest.mark.parametrize("causal", [False, True])
def test_entities_match_the_transformers_pipeline(tmp_path, causal):
    rng, bert = random.Random(0), lively_bert(TaskConfig("ner", 64, labels=TAGS), causal=causal)
    model, tokenizer = exported(bert, tmp_path)
    texts = [f"{toy_sentence(rng)} extra {toy_sentence(rng)}" for _ in range(8)]
    theirs = transformers.pipeline(
        "ner", model, tokenizer=tokenizer, aggregation_strategy="first", device="cpu"
    )(texts)
    ours = [prediction["entities"] for prediction in bert.predict(texts)]
    assert any(ours) and [[(e["start"], e["end"], e["label"]) for e in entities] for entities in ours] == [
        [(e["start"], e["end"], e["entity_group"]) for e in their] for their in theirs
    ]
    words, tags = [text.split() for text in texts], [3, 4, 1, *[0] * 30]
    encoded = tokenizer(words, is_split_into_words=True, padding=True, return_tensors="pt")
    labels = [
        [-100 if word is None or word == ids[n - 1] else tags[word] for n, word in enumerate(ids)]
        for ids in map(encoded.word_ids, range(8))
    ]
    records = [{"tokens": word, "tags": [TAGS[n] for n in tags[: len(word)]]} for word in words]
    assert packed_loss(bert, records) == pytest.approx(
        model(**encoded, labels=torch.tensor(labels)).loss.item(), abs=1e-5
    )


def perfect_predictions(config, records, kind="wordpiece"):
    """What a network would say if it had learnt each target exactly."""
    task = task_for(config, toy_tokenizer_of(kind))
    examples = task.read_labelled(records, LabelSettings()).examples

    def logits(unit):
        labels = np.array(unit.labels, int)
        return 9.0 * (np.eye(len(TAGS))[labels] if config.kind == "ner" else (labels[:, None] & [2, 4]) > 0)

    both = zip(examples, task.encode(examples, training=True), task.encode(examples), strict=True)
    return [task.decode(example, plain, list(map(logits, taught.units))) for example, taught, plain in both]


AWKWARD = "İ 😀👩‍👩‍👧   [SEP]\u200b\tnaïve\r\n" + "bada " * 40
NAME = unicodedata.normalize("NFD", "Zoé  Café")


each_tokenizer = pytest.mark.parametrize("kind", ["wordpiece", "bpe", "unigram"])


@each_tokenizer
def test_answers_are_exact_slices_far_into_an_awkward_passage(kind):
    passage = f"{AWKWARD}{NAME}, {AWKWARD}"
    answers = [{"text": NAME, "answer_start": len(AWKWARD) + 4}], [{"text": "naïve"}], []
    records = [
        {"id": f"q{n}", "question": "kida?", "context": passage, "answers": a} for n, a in enumerate(answers)
    ]
    found = perfect_predictions(TaskConfig("squad", 32, abstains=True), records, kind)
    assert [(prediction["id"], prediction["answer"], prediction["start"]) for prediction in found] == [
        ("q0", NAME, len(AWKWARD)),
        ("q1", "naïve", AWKWARD.index("naïve")),
        ("q2", "", None),
    ]
    with pytest.raises(bj.UsageError, match='row 1: the answer "Rome" is not in its passage'):
        perfect_predictions(TaskConfig("squad", 32), [records[0] | {"answers": ["Rome"]}])


@each_tokenizer
def test_entities_are_exact_slices_across_windows_and_within_unspaced_text(kind):
    text = f"{AWKWARD}{NAME} {AWKWARD}きょうはのはき"
    spans = [(len(AWKWARD), len(AWKWARD + NAME), "PER"), (len(text) - 7, len(text) - 4, "LOC")]
    found, empty = perfect_predictions(
        TaskConfig("ner", 16, labels=TAGS),
        [{"text": text, "entities": spans}, {"text": "\u200b", "entities": []}],
        kind,
    )
    assert [(e["start"], e["end"], e["label"]) for e in found["entities"]] == spans
    assert [e["text"] for e in found["entities"]] == [NAME, "きょう"] and empty == {"entities": []}


@each_tokenizer
def test_an_entity_holds_neither_the_spaces_nor_the_punctuation_around_it(kind):
    text = "x  (bada)\n\nkida   moni, のx"
    spans = [(4, 8, "PER"), (11, 22, "LOC"), (24, 25, "PER")]
    (found,) = perfect_predictions(
        TaskConfig("ner", 64, labels=TAGS), [{"text": text, "entities": spans}], kind
    )
    assert [entity["text"] for entity in found["entities"]] == ["bada", "kida   moni", "の"]


def test_an_answer_neither_starts_nor_ends_at_a_token_of_spaces():
    task = task_for(TaskConfig("squad", 32), toy_tokenizer_of("bpe"))
    (example,) = task.read([{"question": "kida", "context": "bada\n\nmoni\n\nsuru"}], LabelSettings())
    (encoded,) = task.encode([example])
    spelt = [task.tokenizer.decode([token]) for token in encoded.units[0].token_ids]
    logits = np.array([[9.0 if text.isspace() else float(text in "moni")] * 2 for text in spelt])
    answer = task.decode(example, encoded, [logits])["answer"]
    assert answer and answer in "moni"


@each_tokenizer
def test_a_word_without_tokens_shifts_no_tag(kind):
    record = {"tokens": ["\u200b", "", "kida", "\ufe0f", "Zoé"], "tags": ["O", "O", "B-LOC", "O", "B-PER"]}
    (found,) = perfect_predictions(TaskConfig("ner", 16, labels=TAGS), [record], kind)
    assert [(e["text"], e["label"]) for e in found["entities"]] == [("kida", "LOC"), ("Zoé", "PER")]


def test_the_parts_of_a_given_word_are_trained_on_only_within_an_entity():
    task = task_for(TaskConfig("ner", 16, labels=TAGS[::-1]), toy_tokenizer())
    examples = task.read_labelled(
        [{"tokens": ["a.b", "o'bri"], "tags": ["O", "B-PER"]}], LabelSettings()
    ).examples
    ((unit,),) = (encoded.units for encoded in task.encode(examples, training=True))
    assert list(unit.positions) == [1, 4, 5, 6]
    assert [TAGS[::-1][label] for label in unit.labels] == ["O", "B-PER", "I-PER", "I-PER"]


@pytest.mark.parametrize(
    ("changes", "part"),
    [
        ({"bilstm": True, "pooler": False}, "a BiLSTM"),
        ({"features": (0, 1), "pooler": False}, "other layers"),
        ({"causal": True}, "last token"),
    ],
)
def test_a_variant_reads_the_whole_of_its_own_text_and_is_not_exported_as_something_else(
    tmp_path, changes, part
):
    bert = lively_bert(TaskConfig("regress", 32), **changes)
    texts = ["bada bale kida", "bada bale suru", "moni", "bada bale kida"]
    packed = [prediction["value"] for prediction in bert.predict(texts)]
    assert abs(packed[0] - packed[1]) > 1e-4 and packed[0] == pytest.approx(packed[3], abs=1e-5)
    assert bert.predict(texts[1:2])[0]["value"] == pytest.approx(packed[1], abs=1e-5)
    with pytest.raises(bj.UsageError, match=part):
        bert.export_hf(tmp_path / "out")


def test_what_was_noted_about_a_task_lapses_once_transformers_trains_its_head(tmp_path):
    model, _ = exported(lively_bert(TaskConfig("mrpc", 20, labels=("0", "1"), pair=True)), tmp_path)
    model.classifier.bias += 0.001
    model.save_pretrained(tmp_path)
    assert bj.load(tmp_path).task == TaskConfig("classify", 64, labels=("0", "1"))


@pytest.mark.parametrize(
    ("config", "record", "message"),
    [
        (
            TaskConfig("ner", 32, labels=TAGS),
            {"text": "in Rome", "entities": [[3, 6, "LOC"]]},
            "within a word.*'Rom'",
        ),
        (
            TaskConfig("ner", 32, labels=TAGS),
            {"text": "in May", "entities": [[3, 6, "DATE"]]},
            '"DATE" is not among',
        ),
        (TaskConfig("squad", 32), {"question": "q", "context": "c", "answer": "d"}, "not in its passage"),
    ],
)
def test_labels_that_could_never_be_matched_are_not_scored(config, record, message):
    with pytest.raises(bj.UsageError, match=message):
        bj.evaluate(lively_bert(config), [record])
