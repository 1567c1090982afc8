import itertools
import json
import random
import shutil
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from etils.epath import Path

import bertjax as bj
from bertjax.cli import main
from bertjax.config.schema import TaskConfig
from bertjax.config.settings import FinetuneSettings
from bertjax.inference import Predictor
from bertjax.training import checkpoint
from bertjax.training.reporting.metrics import read_records
from bertjax.weights import weights_of
from bertjax.workflows.labelled_data import read_examples, task_from_settings
from tests.helpers import (
    TINY_HUB_MODEL,
    WORDS,
    assert_trees_close,
    command,
    files_of,
    finish,
    flags,
    lively_bert,
    lively_network,
    saved_steps,
    toy_sentence,
)

QUICK = {
    "task": "classify",
    "epochs": 3,
    "batch_size": 16,
    "lr": 0.01,
    "precision": "float32",
    "dropout": 0.1,
}


def reviews(count, seed=0):
    """Those of different seeds share no text."""
    rng = random.Random(seed)
    texts = (f"{toy_sentence(rng, 1, 4)} {WORDS[seed]} {'yz'[n % 2]}" for n in range(count))
    return [{"text": text, "label": ("Yes, good", "bad")[n % 2]} for n, text in enumerate(texts)]


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder = tmp_path_factory.mktemp("start")
    lively_bert().export_hf(folder)
    return folder


@pytest.fixture(scope="module")
def tuned(start, tmp_path_factory):
    """A finished run's folder, which tests must not change, and its model."""
    folder = tmp_path_factory.mktemp("tuned")
    return folder, bj.finetune(start, train=reviews(160), dev=reviews(40, 1), out=folder, **QUICK)


def test_the_commands_take_an_untidy_table_to_the_same_model_and_serve_it(
    start, tuned, tmp_path, capfd, monkeypatch
):
    def output(*arguments):
        main(list(map(str, arguments)))
        return [json.loads(line) for line in capfd.readouterr().out.splitlines()]

    monkeypatch.chdir(tmp_path)
    table = pd.DataFrame(reviews(160)).rename(columns=str.title).to_csv(sep=";", lineterminator="\r\n\r\n")
    (tmp_path / "train.csv").write_bytes(f"\ufeffReviews\r\n{table}".encode())
    pd.DataFrame(reviews(40, 1)).to_parquet("dev.parquet")
    (summary,) = output(
        "finetune",
        start,
        "--train",
        "train.csv",
        "--dev",
        "dev.parquet",
        "--out",
        "run",
        *flags(QUICK),
        "--json",
    )
    assert summary["accuracy"] > 0.9 and summary["train_examples"] == 160
    assert_trees_close(weights_of(bj.load("run").network), weights_of(tuned[1].network), 0)

    output("export", "run", "--out", "hf")
    (scores,) = output("evaluate", "hf", "dev.parquet", "--batch-size", 3, "--json")
    assert scores == {"examples": 40} | {
        name: summary[name] for name in ("accuracy", "f1", "macro_f1", "matthews")
    }
    texts = ["kida y", "", "moni bale z"]
    (tmp_path / "new.txt").write_text("\n".join(texts))
    lines = output("predict", "run", "new.txt")
    assert [line["label"] for line in lines[::2]] == ["Yes, good", "bad"] and lines == tuned[1].predict(texts)
    served = transformers.pipeline("text-classification", "hf", device="cpu")(texts)
    assert served == [pytest.approx(line, abs=1e-5) for line in lines]


def test_eight_devices_train_the_model_that_one_does(start, tuned, tmp_path):
    for name, records in ("train", reviews(160)), ("dev", reviews(40, 1)):
        (tmp_path / f"{name}.json").write_text(json.dumps(records))
    files = "--train", tmp_path / "train.json", "--dev", tmp_path / "dev.json", "--out", tmp_path / "run"
    out, log = finish(command("finetune", start, *files, *flags(QUICK), "--json", devices=8))
    assert "8 x CPU" in log and json.loads(out)["accuracy"] == tuned[1].summary["accuracy"]
    many, one = (
        [record["train_loss"] for record in read_records(run)] for run in (tmp_path / "run", tuned[0])
    )
    np.testing.assert_allclose(many, one, atol=1e-3)


def test_an_interrupted_run_ends_the_same_and_keeps_its_best_epoch(start, tuned, tmp_path, monkeypatch):
    scripted, seen = iter([0.5, KeyboardInterrupt, 0.9, 0.7]), []

    def score(_, examples, weights):
        accuracy = next(scripted)
        if accuracy is KeyboardInterrupt:
            raise accuracy
        seen.append({name: np.array(weight) for name, weight in weights.items()})
        return {"macro_f1": accuracy}

    def run():
        return bj.finetune(start, train=reviews(160), dev=reviews(40, 1), out=tmp_path, save_every=7, **QUICK)

    monkeypatch.setattr(Predictor, "score", score)
    with pytest.raises(KeyboardInterrupt):
        run()
    resumed = run()
    assert tuned[1].summary["best_epoch"] == 3
    assert_trees_close(seen[-1], weights_of(tuned[1].network), 0)
    assert saved_steps(tmp_path) == [20, 30]
    for bert in resumed, run(), bj.load(tmp_path):
        assert_trees_close(weights_of(bert.network), seen[1], 0)
    assert (resumed.summary["best_epoch"], resumed.summary["macro_f1"]) == (2, 0.9)


def test_training_gives_pytorchs_weights_also_for_tokens_that_never_occur(tmp_path, monkeypatch):
    bert = lively_bert(TaskConfig("classify", 32, labels=("Yes, good", "bad")))
    bert.export_hf(tmp_path / "start")
    records = reviews(12)
    settings = QUICK | {"epochs": 5, "warmup_steps": 1, "batch_size": 12, "dropout": 0, "weight_decay": 2.0}
    rising = itertools.count()  # So that the last epoch is kept.
    monkeypatch.setattr(Predictor, "score", lambda *_: {"macro_f1": next(rising)})
    tuned = bj.finetune(
        bert, train=records, dev=[records[0] | {"text": "q"}], out=tmp_path / "run", **settings
    )

    model = transformers.BertForSequenceClassification.from_pretrained(tmp_path / "start").eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "start")
    groups = [
        {"params": [parameter], "weight_decay": 2.0 * (parameter.ndim > 1)}
        for parameter in model.parameters()
    ]
    optimizer = torch.optim.AdamW(groups, 0.01, eps=1e-6)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 1, 5)
    batch = tokenizer([record["text"] for record in records], padding=True, return_tensors="pt")
    for _ in range(5):
        model(**batch, labels=torch.arange(12) % 2).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    ours = weights_of(tuned.network)
    np.testing.assert_allclose(
        ours["encoder.embeddings.tokens"], model.bert.embeddings.word_embeddings.weight.detach(), atol=1e-4
    )
    np.testing.assert_allclose(
        ours["heads.sequence.dense.weight"], model.classifier.weight.detach(), atol=1e-4
    )


def test_a_bilstm_on_frozen_left_to_right_features_learns_what_follows_a_word(tmp_path):
    rng, bert = random.Random(0), lively_bert(causal=True, width=32)
    sentences = [[*toy_sentence(rng, 1, 2).split(), "yz"[n % 2]] for n in range(200)]
    records = [
        {"tokens": sentence, "tags": [*["O"] * (len(sentence) - 2), f"B-{sentence[-1]}", "O"]}
        for sentence in sentences
    ]
    settings = QUICK | {"task": "ner", "epochs": 4, "batch_size": 4, "lr": 0.005, "save_every": 50}
    tuned = bj.finetune(bert, train=records, out=tmp_path, bilstm=True, features=[0, -1], **settings)
    assert tuned.summary["f1"] > 0.9 and tuned.summary["dev_examples"] >= 20
    again = bj.load(tmp_path)
    assert again.config.causal and again.config.features == (0, 1)
    before, after = weights_of(bert.network.encoder), weights_of(again.network.encoder)
    assert_trees_close(after, {name: before[name] for name in after}, 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train": reviews(8)[::2]}, 'only one class, "Yes, good"'),
        (
            {"dev": [{"text": "a", "label": "Neutral"}]},
            r'row 1: the label "Neutral" is not .*\(bad, Yes, good\)',
        ),
        (
            {"dev": [{"text": "a", "text_pair": "b", "label": "bad"}], "pair_column": "text_pair"},
            "no column text_pair",
        ),
        ({"train": [{"text": "a", "label": n / 7} for n in range(99)]}, "--task regress"),
        ({"task": "mrpc"}, "mrpc has pairs"),
        ({"task": "summarise"}, "task must be one of"),
        ({"max_len": 65}, "more than the model's 64 positions"),
        ({"features": [-3]}, "no layer -3"),
        ({"epoch": 1}, "Did you mean epochs"),
        ({"stride": 8}, "--stride would do nothing"),
        ({"metric": "pearson"}, "metric must be one of macro_f1, accuracy"),
        (
            {"dev": [review | {"text": review["text"].title()} for review in reviews(8)]},
            "8 of the 8 training examples",
        ),
        (
            {"task": "squad", "train": [{"question": "bada kile " * 30, "context": "น้ำ ขึ้น", "answer": "น้ำ"}]},
            "100% of the tokens in the training data are unknown",
        ),
        ({"train": [{"text": "\x1b$Bbada\x1b(B", "label": n} for n in (0, 1)]}, "control characters"),
    ],
)
def test_a_mistake_is_reported_before_anything_is_written(start, tmp_path, changes, message):
    with pytest.raises(bj.UsageError, match=message):
        bj.finetune(
            start, out=tmp_path / "run", **QUICK | {"train": reviews(8), "dev": reviews(4, 1)} | changes
        )
    assert not (tmp_path / "run").exists()


def test_a_folder_that_holds_another_run_is_left_alone(start, tuned, run, corpus, tmp_path):
    folder = shutil.copytree(tuned[0], tmp_path / "copy")
    before, same = files_of(folder), QUICK | {"train": reviews(160), "dev": reviews(40, 1), "out": folder}
    for model, changes, message in [
        (start, {"lr": 0.5}, "lr=0.01, not 0.5"),
        (start, {"train": reviews(160, 2)}, "other --train data"),
        (folder, {}, "another MODEL"),
        (run, {"out": run}, "holds a pretraining run"),
    ]:
        with pytest.raises(bj.UsageError, match=message):
            bj.finetune(model, **same | changes)
    with pytest.raises(bj.UsageError, match="holds a fine-tuning run"):
        bj.pretrain(corpus, out=folder)
    assert files_of(folder) == before


@pytest.mark.slow
def test_the_tiny_hub_model_learns_sts_b_in_one_epoch(hub, real_data, tmp_path):
    files = {part: real_data / f"glue/STS-B/{part}.tsv" for part in ("train", "dev")}
    summary = bj.finetune(hub(TINY_HUB_MODEL), task="stsb", epochs=1, out=tmp_path, **files).summary
    assert summary["pearson"] > 0.72 and summary["spearman"] > 0.72


def test_an_own_task_trains_through_its_forward_and_sees_true_token_ids(tmp_path):
    start = lively_bert()
    (word,) = start.tokenizer.encode(["z"])[0]

    class Peeking(bj.get_task("classify")):
        def forward(self, network, inputs, columns, noise=None):
            return super().forward(network, inputs, columns, noise) * 0 + 100

        def loss(self, logits, inputs, targets):
            return logits[..., 0] + (inputs.token_ids == word).any()

    bj.register_task("classify:peeking", Peeking)
    train = [{"text": "z " * n + "y", "label": n % 2} for n in range(1, 9)]
    bj.finetune(start, task="classify:peeking", train=train, out=tmp_path, epochs=1)
    assert read_records(tmp_path)[0]["train_loss"] == pytest.approx(101)

    for loss, message in (
        (lambda x: 2 * x[..., 0], "another model, loss"),
        (lambda x: x.mean(), "not their mean"),
    ):
        Peeking.loss = lambda self, logits, *_, loss=loss: loss(logits)
        with pytest.raises(bj.UsageError, match=message):
            bj.finetune(start, task="classify:peeking", train=train, out=tmp_path, epochs=1)


class Spread(bj.SequenceTask):
    """Vector targets, and a loss that centres the outputs over the whole step."""

    metrics, outputs = ("error",), 2

    def target(self, example):
        return np.float32([1, -1] if example.label == "bad" else [-1, 1])

    def loss(self, logits, inputs, targets):
        weights = targets.weights[..., None]
        centre = (logits * weights).sum((0, 1)) / weights.sum()
        return ((logits - centre - targets.labels) ** 2).sum(-1)

    def decode(self, example, encoded, outputs):
        return {"vector": outputs[0][0].tolist()}

    def score(self, examples, predictions):
        wanted, found = list(map(self.target, examples)), [record["vector"] for record in predictions]
        return {"error": float(np.abs(found - np.mean(found, 0) - wanted).mean())}


def test_an_own_loss_that_couples_rows_ignores_accumulation_and_the_least_error_is_kept(start, tmp_path):
    bj.register_task("spread", Spread)
    settings = QUICK | {"task": "spread", "train": reviews(96), "dev": reviews(20, 1), "batch_size": 48}
    settings |= {"max_len": 16}
    whole, parts = (bj.finetune(start, out=tmp_path / str(n), accumulate=n, **settings) for n in (1, 4))
    losses = [[r["train_loss"] for r in read_records(tmp_path / n) if "train_loss" in r] for n in "14"]
    assert losses[0] and losses[1] == pytest.approx(losses[0], rel=1e-4)
    errors = [record["error"] for record in read_records(tmp_path / "1") if "error" in record]
    assert whole.summary["error"] == pytest.approx(min(errors)) and min(errors) < max(errors)
    assert parts.summary["error"] == pytest.approx(whole.summary["error"], rel=1e-3)


def test_a_folder_with_several_splits_is_refused_in_python_and_on_the_command_line(tuned, tmp_path, capsys):
    (data := tmp_path / "data").mkdir()
    for name in "train.csv", "Dev_matched.csv", "testb.csv":
        pd.DataFrame(reviews(20)).to_csv(data / name)
    with pytest.raises(bj.UsageError, match=r"several splits: .*Dev_matched.csv, .*train.csv"):
        bj.finetune(tuned[0], train=data, out=tmp_path / "run", **QUICK)
    training = "finetune", tuned[0], "--task", "classify", "--out", tmp_path / "run", "--train"
    for words in (*training, data), (*training, *data.iterdir()), ("evaluate", tuned[0], data):
        with pytest.raises(SystemExit):
            main(list(map(str, words)))
        assert "several splits" in capsys.readouterr().err
    assert bj.evaluate(tuned[0], [data / "Dev_matched.csv", data / "testb.csv"])["examples"] == 40


def test_no_dev_examples_tokens_are_trained_on_however_they_are_spelt(start, messages):
    def split(train, dev, **settings):
        bert, chosen = bj.load(start), FinetuneSettings(**settings)
        found = read_examples(
            task_from_settings("classify", bert.tokenizer, bert.config, chosen), train, dev, chosen
        )
        return [[" ".join(example.texts[0].lower().split()) for example in part] for part in found[1:3]]

    train = list({review["text"]: review for review in reviews(100)}.values())
    shouted = [record | {"text": record["text"].upper().replace(" ", "  ")} for record in train]
    assert split(train, shouted[:10])[0] == [record["text"] for record in train[10:]]
    assert f"Left out 10 of the {len(train)} training examples" in messages()
    assert len(split(train, shouted[:10], keep_overlap=True)[0]) == len(train)
    longer = [record | {"text": "bada " * 6 + record["text"]} for record in train[:3]]
    assert len(split(train[3:] + longer[:2], longer[2:], max_len=8)[0]) == len(train[3:])
    training, held = split(train + shouted, None)
    assert held and not set(training) & set(held)


def test_a_model_that_always_says_the_common_class_scores_badly(start, tmp_path):
    records = [review | {"label": "ok" if n % 20 else "fraud"} for n, review in enumerate(reviews(40))]
    tuned = bj.finetune(start, task="classify", train=records, out=tmp_path, epochs=1)
    tuned.network.heads["sequence"].dense.bias[...] += jnp.array([-99, 99])
    for bert in tuned, replace(tuned, task=TaskConfig("classify", 32, labels=("fraud", "ok"))):
        scores = bj.evaluate(bert, records)
        assert list(scores)[1] == "macro_f1" and scores["macro_f1"] < 0.5
        assert (scores["accuracy"], scores["f1"]) == (0.95, 0)


@pytest.mark.parametrize("task", ["regress", "classify"])
def test_a_starting_model_that_no_epoch_beats_is_kept(tmp_path, task):
    scorer, texts = lively_bert(TaskConfig("regress", 64)), [review["text"] for review in reviews(32, 1)]
    middle = np.median([prediction["value"] for prediction in scorer.predict(texts)])
    scorer.network.heads["sequence"].dense.bias[...] -= middle
    values = np.array([prediction["value"] for prediction in scorer.predict(texts)])
    dev = [{"text": text, "label": int(value > 0)} for text, value in zip(texts, values, strict=True)]
    misleading = [{"text": record["text"] + " .", "label": 1 - record["label"]} for record in dev]
    for _ in range(2):
        tuned = bj.finetune(scorer, train=misleading, dev=dev, out=tmp_path, **QUICK | {"task": task})
        assert tuned.summary["best_epoch"] == 0
    for bert in tuned, bj.load(tmp_path):
        if task == "regress":
            np.testing.assert_allclose(
                [prediction["value"] for prediction in bert.predict(texts)], values, atol=1e-5
            )
        else:
            chances = [prediction["scores"]["1"] for prediction in bert.predict(texts, all_scores=True)]
            np.testing.assert_allclose(chances, torch.tensor(values).sigmoid(), atol=1e-5)


def test_a_later_table_is_read_by_the_columns_that_training_read(start, tmp_path):
    records = [{"review": review["text"], "label": review["label"]} for review in reviews(20)]
    bj.finetune(start, task="classify", train=records, out=tmp_path, epochs=1)
    bert = bj.load(tmp_path)
    assert bert.predict([{"text": "kida y", "review": "moni z"}]) == bert.predict(["moni z"])
    np.testing.assert_array_equal(
        bert.embed([{"text": "kida y", "review": "moni z"}]), bert.embed(["moni z"])
    )


def test_a_kept_head_gives_values_in_the_new_labels_units(tmp_path):
    stars = lively_bert(TaskConfig("regress", 64, shift=3.0, scale=2.0))
    texts = list({review["text"] for review in reviews(60)})
    shares = [found["value"] / 5 for found in stars.predict(texts)]
    records = [{"text": text, "label": share} for text, share in zip(texts, shares, strict=True)]
    tuned = bj.finetune(stars, train=records, out=tmp_path, **QUICK | {"task": "regress"})
    assert tuned.summary["best_epoch"] == 0
    np.testing.assert_allclose([found["value"] for found in tuned.predict(texts)], shares, atol=1e-4)


def test_a_test_file_labelled_minus_one_and_one_does_not_lose_its_negatives():
    with pytest.raises(bj.UsageError, match='the label "-1" is not among'):
        records = [{"text": "bada", "label": label} for label in (-1, 1)]
        bj.evaluate(lively_bert(TaskConfig("classify", 32, labels=("0", "1"))), records)


@pytest.mark.slow
def test_a_run_reloads_with_the_closure_that_it_trained_with(tmp_path):
    def sloped(slope):
        def leaky(x):
            return jnp.maximum(x, slope * x)

        bert = lively_bert()
        return replace(bert, network=lively_network(bert.config, [], activation=leaky))

    models = {slope: sloped(slope) for slope in (0.1, 0.9)}
    tuned = {
        n: bj.finetune(model, train=reviews(20), out=tmp_path / str(n), **QUICK)
        for n, model in models.items()
    }
    for slope, bert in tuned.items():
        again = bj.load(tmp_path / str(slope))
        assert again.network.encoder.activation is models[slope].network.encoder.activation
        assert again.predict(["kida y"]) == bert.predict(["kida y"])


def test_labels_of_which_a_text_has_several_are_learnt(tmp_path):
    rng = random.Random(0)
    sets = [rng.sample("xyz", rng.randint(0, 3)) for _ in range(400)]
    records = [
        {"text": " ".join([toy_sentence(rng, 2, 2), *labels]), "labels": ",".join(labels)} for labels in sets
    ]
    start = lively_bert(width=64, heads=4)  # A narrower one learns only to count the words.
    tuned = bj.finetune(start, train=records, out=tmp_path, **QUICK | {"task": "multilabel", "epochs": 10})
    assert tuned.summary["macro_f1"] > 0.9
    assert [prediction["labels"] for prediction in tuned.predict(["bada kile z x", "bada kile"])] == [
        ["x", "z"],
        [],
    ]


def test_a_note_that_cannot_be_read_for_a_moment_does_not_cost_the_best_checkpoint(tmp_path, monkeypatch):
    def unavailable(path):
        raise OSError("try again")

    with checkpoint.saving(Path(tmp_path), keep=1) as saver:
        saver.save(1, {"weights": {"x": jnp.zeros(1)}}, checkpoint.Best(1, {}))
        saver.save(2, {"weights": {"x": jnp.ones(1)}}, checkpoint.Best(1, {}))
        monkeypatch.setattr(checkpoint, "read_json", unavailable)
    assert saved_steps(tmp_path) == [1, 2]
