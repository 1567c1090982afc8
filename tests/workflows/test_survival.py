import os
import random
import re
import resource
import shutil
import signal
import time

import jax
import numpy as np
import pytest

import bertjax as bj
from bertjax.training import checkpoint
from bertjax.training.reporting.metrics import read_records
from bertjax.training.sharding import Layout
from tests.helpers import (
    SMALL_RUN,
    assert_trees_close,
    command,
    cut_back,
    files_of,
    finish,
    flags,
    hosts,
    saved_steps,
    wait_until,
    weights,
)

ENDLESS = SMALL_RUN | {"steps": 10**6, "save_every": 10**6, "eval_every": 10**6, "log_every": 1}


def curve(run):
    return {record["step"]: (record["train_loss"], record["tokens"]) for record in read_records(run)}


def logged(run):
    return max(curve(run), default=0)


@pytest.mark.parametrize("kills", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_a_run_that_is_killed_again_and_again_ends_with_the_same_bits(corpus, tmp_path, kills):
    settings = SMALL_RUN | {"steps": 150 * kills, "save_every": 25, "log_every": 5}
    run, rng, unfinished = tmp_path / "killed", random.Random(0), 0
    arguments = "pretrain", corpus.path, "--out", run, *flags(settings)

    def drafts():
        return set((run / "checkpoints").glob("*tmp*"))

    def has_saved():
        return max(saved_steps(run), default=0) > step

    def is_saving():
        return bool(drafts() - before)

    for kill in range(kills):
        before, step = drafts(), max(saved_steps(run), default=0)
        with hosts(1, *arguments) as (process,):
            if kill % 5 == 4:  # While it starts, restores or compiles.
                time.sleep(rng.uniform(0, 4))
            elif kill % 2:
                wait_until(is_saving, process)
                time.sleep(rng.uniform(0, 0.01) * (kill > 1))
            else:
                wait_until(has_saved, process)
                time.sleep(rng.uniform(0, 0.1))
        assert process.returncode == -signal.SIGKILL
        unfinished += is_saving()
    assert unfinished >= kills // 4
    _, log = finish(command(*arguments))
    assert "Resuming after step" in log and "damaged" not in log and not drafts()

    straight = bj.pretrain(corpus, out=tmp_path / "straight", **settings)
    assert_trees_close(weights(run), weights(straight), 0)
    assert [record["step"] for record in read_records(run)] == list(curve(tmp_path / "straight"))
    assert curve(run) == curve(tmp_path / "straight")


@pytest.mark.parametrize(
    ("count", "number"),
    [
        (1, signal.SIGTERM),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(1, 2), (2, signal.SIGTERM), (2, 2)]),
    ],
)
def test_a_signal_to_any_host_saves_the_last_step_and_stops_all(corpus, tmp_path, count, number):
    with hosts(count, "pretrain", corpus.path, "--out", tmp_path, *flags(ENDLESS)) as processes:
        # Reading also keeps the pipe from filling up.
        next(line for line in processes[0].stderr if line.startswith("step 30/"))
        with pytest.raises(bj.UsageError, match="another command is training"):
            processes[-1].send_signal(signal.SIGSTOP)
            bj.pretrain(corpus, out=tmp_path, **ENDLESS)
        processes[-1].send_signal(number)
        processes[-1].send_signal(signal.SIGCONT)
        logs = [process.communicate(timeout=100)[1] for process in processes]
    assert [process.returncode for process in processes] == [128 + number] * count
    assert saved_steps(tmp_path) == [logged(tmp_path)] and logged(tmp_path) >= 30
    assert f"Stopped after step {logged(tmp_path)}" in logs[0] and "Traceback" not in "".join(logs)


def test_ctrl_c_in_python_saves_and_the_run_goes_on_to_the_same_bits(run, corpus, tmp_path, monkeypatch):
    def interrupt(_, step):
        if step == 13:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr("bertjax.training.reporting.progress.Display.advance", interrupt)
    with pytest.raises(KeyboardInterrupt):
        bj.pretrain(corpus, out=tmp_path, **SMALL_RUN)
    assert saved_steps(tmp_path) == [5, 10, 13]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert_trees_close(weights(bj.pretrain(corpus, out=tmp_path, **SMALL_RUN)), weights(run), 0)


def test_checkpoints_are_also_saved_by_time_and_only_the_newest_are_kept(corpus, tmp_path):
    bj.pretrain(corpus, out=tmp_path, **SMALL_RUN | {"save_every": 1000, "save_minutes": 1e-9, "keep": 2})
    assert saved_steps(tmp_path) == [19, 20]


def test_half_written_files_are_passed_over_and_a_relative_path_works(run, corpus, tmp_path, monkeypatch):
    folder = cut_back(run, tmp_path / "run", 10)
    (folder / "checkpoints/15.orbax-checkpoint-tmp").mkdir()
    with open(folder / "metrics.jsonl", "a") as file:
        file.write('{"step": 2')
    monkeypatch.chdir(tmp_path)
    assert_trees_close(
        weights(bj.pretrain(corpus, out="run", **SMALL_RUN | {"save_every": 7})), weights(run), 0
    )


def flip(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 0x10
    file.write_bytes(content)


DAMAGE = {
    "deleted": os.unlink,
    "cut": lambda file: os.truncate(file, file.stat().st_size // 2),
    "flipped": flip,
}


def largest_file(folder):
    return max(files_of(folder), key=lambda path: path.stat().st_size)


@pytest.mark.parametrize(
    ("damage", "part"), [("cut", "weights"), ("flipped", "optimizer"), ("deleted", "weights")]
)
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(run, corpus, tmp_path, messages, damage, part):
    folder = cut_back(run, tmp_path / "run", 15)
    DAMAGE[damage](largest_file(folder / "checkpoints/15" / part))
    assert_trees_close(weights(bj.pretrain(corpus, out=folder, **SMALL_RUN)), weights(run), 0)
    assert re.search(r"checkpoints/15 is damaged.*\n(.*\n)*Resuming after step 10", messages())
    assert len(list(folder.glob("damaged-15-*"))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGE)
def test_no_damage_to_any_one_file_changes_what_is_resumed(run, tmp_path, damage):
    shapes = weights(run)
    moments = jax.eval_shape(bj.make_optimizer(bj.OptimizerConfig()).init, shapes)
    like = Layout.of_this_host().abstract({"weights": shapes, "optimizer": moments})
    for file in filter(os.path.getsize, files_of(run / "checkpoints/15")):
        folder = cut_back(run, tmp_path / "run", 15)
        DAMAGE[damage](folder / file.relative_to(run))
        step, parts = checkpoint.resume(folder, lambda _: like)
        jax.tree.map(np.testing.assert_array_equal, parts, checkpoint.restore(run, step, like))
        shutil.rmtree(folder)


def test_nothing_is_moved_if_no_checkpoint_can_be_read(run, corpus, tmp_path):
    folder = cut_back(run, tmp_path / "run", 15)
    for step in saved_steps(folder):
        largest_file(folder / f"checkpoints/{step}/weights").unlink()
    before = files_of(folder)
    with pytest.raises(bj.UsageError, match="No earlier checkpoint can be read"):
        bj.pretrain(corpus, out=folder, **SMALL_RUN)
    assert files_of(folder) == before


def test_a_full_disk_stops_the_run_with_its_checkpoints_intact(run, corpus, tmp_path):
    folder = cut_back(run, tmp_path / "run", 10)
    before = files_of(folder / "checkpoints")
    with command("pretrain", corpus.path, "--out", folder, *flags(SMALL_RUN | {"keep": 1})) as process:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (20_000, 20_000))
        _, log = process.communicate(timeout=400)
    assert process.returncode == 2 and "step 15 could not be saved" in log and "Traceback" not in log
    assert saved_steps(folder) == [10] and before.items() <= files_of(folder).items()
    assert_trees_close(weights(bj.pretrain(corpus, out=folder, **SMALL_RUN)), weights(run), 0)


# Decay of 1,000 at this rate multiplies the weights by about -1,000 a step.
WILD_RUN = SMALL_RUN | {"lr": 1.0, "weight_decay": 1000.0, "warmup_steps": 0}


def test_a_diverged_run_stops_with_its_last_good_checkpoint(corpus, tmp_path):
    with pytest.raises(bj.UsageError, match=r"diverged at step.*far worse than guessing"):
        bj.pretrain(corpus, out=tmp_path, **WILD_RUN | {"log_every": 1, "save_every": 1})
    assert saved_steps(tmp_path) == [1]
    assert all(np.isfinite(weight).all() for weight in weights(tmp_path).values())


def test_weights_that_are_not_finite_stop_a_run_between_log_lines_and_are_never_saved(corpus, tmp_path):
    with pytest.raises(bj.UsageError, match=r"diverged at step.*no longer finite"):
        bj.pretrain(corpus, out=tmp_path, **WILD_RUN | {"log_every": 1000, "save_every": 1000})
    assert saved_steps(tmp_path) == []
