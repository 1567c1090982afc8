import gzip
import json
import random
import shutil
import sys
from dataclasses import replace

import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import bertjax as bj
from bertjax.system import runtime
from bertjax.training.fit import Run
from bertjax.training.reporting.metrics import read_records
from tests.helpers import (
    SMALL_RUN,
    WORDS,
    assert_trees_close,
    command,
    cut_back,
    files_of,
    finish,
    flags,
    toy_sentence,
    toy_text,
    weights,
)


@pytest.mark.slow
def test_a_language_in_which_neighbours_fix_each_word_is_learnt(tmp_path):
    # One long cycle a document, with no full stop, whose place nothing would fix.
    lines = (" ".join((WORDS * 2)[first : first + size]) for first in range(20) for size in range(8, 15))
    (tmp_path / "cycles.txt").write_text("\n".join(lines))
    corpus = bj.prepare(tmp_path / "cycles.txt", out=tmp_path / "corpus", documents="line")
    shape = {"layers": 2, "width": 64, "seq_len": 16, "dropout": 0}
    bert = bj.pretrain(
        corpus, out=tmp_path / "run", objective="mlm", activation="leaky_relu", steps=2000, **shape
    )
    assert bert.summary["mlm_loss"] < 0.05 and bert.summary["mlm_accuracy"] > 0.97
    assert bert.summary["nsp_accuracy"] is None
    text = " ".join([*WORDS[:6], "[MASK]", *WORDS[7:14]])
    again = bj.load(tmp_path / "run")
    assert again.config.activation == "leaky_relu" and again.fill_mask(text)[0]["token_str"] == WORDS[6]


def test_left_to_right_learns_the_next_word_and_cannot_see_it(corpus, tmp_path):
    bert = bj.pretrain(
        corpus, out=tmp_path, objective="ltr", **SMALL_RUN | {"steps": 400, "save_every": 400, "lr": 5e-3}
    )
    # Each sentence's first word is random, so a model that cannot see ahead stays above log(20) / 9.5.
    assert 0.3 < bert.summary["mlm_loss"] < 1.2
    assert bert.fill_mask("bada bale [MASK] suru")[0]["token_str"] == "bani"


@pytest.mark.slow
def test_a_run_resumes_on_eight_devices_with_fsdp(run, corpus, tmp_path):
    folder, settings = cut_back(run, tmp_path / "run", 10), flags(SMALL_RUN | {"fsdp": 4})
    out, log = finish(command("pretrain", corpus.path, "--out", folder, *settings, "--json", devices=8))
    assert "Devices: 8 x CPU" in log and "FSDP over 4" in log and "Resuming after step 10" in log
    assert json.loads(out)["mlm_loss"] == pytest.approx(read_records(run)[-1]["mlm_loss"], abs=2e-3)
    assert_trees_close(weights(folder), weights(run), 1e-3)


def test_two_phases_are_one_run_that_resumes_in_either(corpus, tmp_path):
    phases = {"phase2_seq_len": 64, "phase2_steps": 8, "phase2_batch_size": 2}
    settings = SMALL_RUN | phases | {"log_every": 1, "keep": 9, "optimizer": "lamb"}
    whole = bj.pretrain(corpus, out=tmp_path / "whole", **settings)
    records = read_records(tmp_path / "whole")
    tokens = np.diff([0, *(record["tokens"] for record in records)])
    assert all(200 < token <= 8 * 32 for token in tokens[:12]) and all(
        64 < token <= 128 for token in tokens[12:]
    )
    # One schedule spans both.
    assert (np.diff([record["lr"] for record in records[2:]]) < 0).all()
    assert bj.load(tmp_path / "whole").seq_len == 64
    for step in 10, 12, 15:
        folder = cut_back(tmp_path / "whole", tmp_path / str(step), step)
        assert_trees_close(weights(bj.pretrain(corpus, out=folder, **settings)), weights(whole), 0)
    with pytest.raises(bj.UsageError, match="phase2_steps=8, not 9"):
        bj.pretrain(corpus, out=folder, **settings | {"phase2_steps": 9})


def test_a_known_device_gets_its_utilisation_logged_and_a_trace_on_request(
    corpus, tmp_path, monkeypatch, messages
):
    monkeypatch.setattr(runtime, "with_makers_figures", lambda device: replace(device, peak_flops=1e10))
    bj.pretrain(corpus, out=tmp_path, profile=True, **SMALL_RUN)
    planned, last = bj.plan(corpus, **SMALL_RUN), read_records(tmp_path)[-1]
    assert last["mfu"] == pytest.approx(last["tokens_per_second"] * planned["flops"] / (20 * 8 * 32) / 1e10)
    assert "% MFU" in messages()
    (trace,) = tmp_path.glob("tensorboard/plugins/profile/*/perfetto_trace.json.gz")
    assert b"dot" in gzip.decompress(trace.read_bytes())


@pytest.mark.parametrize(("steps", "warned"), [(1000, False), (1_000_000, True)])
def test_a_run_of_weeks_is_announced_before_it_starts(corpus, tmp_path, monkeypatch, messages, steps, warned):
    monkeypatch.setattr(Run, "fit", lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        bj.pretrain(corpus, out=tmp_path, size="base", steps=steps)
    assert ("weeks on 1 x CPU" in messages()) == warned


def test_a_finished_run_is_reported_not_repeated(run, corpus, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run")
    summary, last = bj.pretrain(corpus, out=folder, **SMALL_RUN).summary, read_records(run)[-1]
    assert (summary["step"], summary["mlm_loss"]) == (20, last["mlm_loss"])
    assert summary["tokens_per_second"] == pytest.approx(last["tokens"] / last["seconds"])
    assert read_records(folder) == read_records(run)


def test_other_settings_or_text_cannot_resume_a_run(run, corpus, tmp_path):
    before = files_of(run)
    with pytest.raises(bj.UsageError, match=r"activation=gelu, not relu; seq_len=32, not 64\. .*--init"):
        bj.pretrain(corpus, out=run, **SMALL_RUN | {"seq_len": 64, "activation": "relu"})
    (tmp_path / "other.txt").write_text(toy_text(seed=1))
    other = bj.prepare(tmp_path / "other.txt", out=tmp_path / "other", tokenizer=run)
    with pytest.raises(bj.UsageError, match="started with another corpus"):
        bj.pretrain(other, out=run, **SMALL_RUN)
    with pytest.raises(bj.UsageError, match="no --init"):
        bj.pretrain(corpus, out=run, init=run, **SMALL_RUN)
    with pytest.raises(bj.UsageError, match="already exists"):
        bj.pretrain(corpus, out=tmp_path, **SMALL_RUN)
    assert files_of(run) == before


def test_init_takes_weights_only_and_announces_a_new_head(run, toy_file, tmp_path, messages):
    start = bj.load(run)
    del start.network.heads["nsp"]
    settings = {"seq_len": 32, "batch_size": 8, "steps": 1, "lr": 1e-7, "objective": "mlm+nsp"}
    bert = bj.pretrain(toy_file, out=tmp_path, init=start, **settings)
    assert "random weights: heads.nsp" in messages()
    assert [record["step"] for record in read_records(tmp_path)] == [1]
    assert_trees_close({name: weights(bert)[name] for name in weights(start)}, weights(start), 1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"steps": 0}, "steps must be at least 1"),
        ({"steps": 1e6}, "steps must be a whole number"),
        ({"steps": 10, "warmup_steps": 10}, "warmup_steps must be between 0 and 9"),
        ({"seq_len": 3}, "seq_len must be between 8"),
        ({"batch_size": -1}, "batch_size must be between 1"),
        ({"lr": float("nan")}, "lr must be a finite number"),
        ({"size": "huge"}, "size must be one of tiny"),
        ({"width": 100, "heads": 3}, "not a multiple of heads"),
        ({"width": 32_768, "layers": 500}, "GB on each device"),
        ({"mask_mix": (0.8, 0.1, 0.2)}, "sum to 1"),
        ({"mask_rate": 15}, "mask_rate must be above 0 and at most 1"),
        ({"dropout": 1}, "dropout must be between"),
        ({"activation": "rellu"}, "unknown activation"),
        ({"fsdp": 2}, "fsdp 2 does not divide the 1 device"),
        ({"coordinator": "127.0.0.1:1"}, "together"),
        ({"coordinator": "127.0.0.1", "num_processes": 2, "process_id": 0}, "HOST:PORT"),
        ({"coordinator": "127.0.0.1:1", "num_processes": 2, "process_id": 2}, "between 0 and 1"),
        ({"phase2_steps": 5}, "needs --phase2-seq-len"),
        ({"steps": 5, "phase2_seq_len": 512, "phase2_steps": 5}, "between 1 and 4"),
        ({"batchsize": 8}, "Did you mean batch_size"),
    ],
)
def test_impossible_settings_are_refused_before_anything_is_written(corpus, tmp_path, settings, message):
    with pytest.raises(bj.UsageError, match=message):
        bj.pretrain(corpus, out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_a_model_and_settings_or_corpus_that_do_not_fit_are_refused(run, corpus, tmp_path):
    for settings, message in ({"size": "mini"}, "has layers=1, not 4"), ({"seq_len": 600}, "512 positions"):
        with pytest.raises(bj.UsageError, match=message):
            bj.pretrain(corpus, out=tmp_path / "run", init=run, **settings)
    # The same tokens in another order: nothing would be out of range.
    shuffled = bj.Tokenizer(corpus.tokenizer.vocabulary[::-1])
    (tmp_path / "text.txt").write_text(toy_text())
    other = bj.prepare(tmp_path / "text.txt", out=tmp_path / "other", tokenizer=shuffled)
    with pytest.raises(bj.UsageError, match=f"another vocabulary.*--tokenizer {run}"):
        bj.pretrain(other, out=tmp_path / "run", init=run)
    with pytest.raises(bj.UsageError, match="another vocabulary"):
        bj.evaluate(run, other)
    assert not (tmp_path / "run").exists()


def test_a_users_function_is_stored_by_name(corpus, tmp_path):
    def cubed(x):
        return jax.nn.relu(x) ** 3

    bert = bj.pretrain(corpus, out=tmp_path, activation=cubed, **SMALL_RUN | {"steps": 1})
    assert bert.network.encoder.activation is bj.load(tmp_path).network.encoder.activation is cubed
    before = bj.evaluate(bert, corpus)
    bj.register_activation("cubed", lambda x: 50 * x)
    assert bj.evaluate(bert, corpus) == before
    with pytest.raises(bj.UsageError, match="another function"):
        bj.load(tmp_path)
    with command("fill-mask", tmp_path, "[MASK]") as process:
        assert "register_activation('cubed'" in process.communicate()[1]


@pytest.mark.parametrize("documents", ["file", "line"])
def test_one_document_or_one_sentence_documents_train(tmp_path, messages, documents):
    rng = random.Random(0)
    sentences = [f"{toy_sentence(rng, 5, 12)}." for _ in range(4000)]
    corpus = bj.prepare(sentences, out=tmp_path / "corpus", documents=documents)
    assert bj.pretrain(corpus, out=tmp_path / "run", **SMALL_RUN).summary["nsp_loss"] < 0.75
    assert ("from far away" in messages()) == (documents == "file")


def test_tensorboard_reads_what_the_json_lines_hold(run):
    board, records = EventAccumulator(str(run / "tensorboard")).Reload(), read_records(run)
    for name in "train_loss", "lr", "tokens_per_second", "mlm_loss", "nsp_accuracy":
        expected = [(record["step"], record[name]) for record in records if name in record]
        np.testing.assert_allclose(
            [(scalar.step, scalar.value) for scalar in board.Scalars(name)], expected, 1e-6
        )
    assert records[-1]["step"] == 20


@pytest.mark.slow
def test_real_text_is_predicted_better_than_by_word_frequency(real_data, tmp_path):
    wikipedia = real_data / "pretrain/en-wikipedia"
    corpus = bj.prepare(
        f"{wikipedia}/train/wiki_0[0-2].gz", valid=wikipedia / "valid", vocab_size=1024, out=tmp_path / "c"
    )
    counts = np.bincount(corpus.train.tokens[: corpus.summary["tokens"]], minlength=1024) + 1
    by_frequency = -np.log(counts / counts.sum())[corpus.train.tokens[corpus.summary["tokens"] :]].mean()
    bert = bj.pretrain(corpus, out=tmp_path / "run", steps=800, seq_len=32)
    assert bert.summary["mlm_loss"] < by_frequency - 0.2
