import csv
import json
import random

import jax.numpy as jnp
import numpy as np
import pytest

import bertjax as bj
from bertjax import cli
from bertjax.lab.arms import STUDIES, arms_of
from bertjax.model.network import abstract_network, random_weights
from bertjax.training.loop import Trainer
from tests.helpers import SMALL_RUN, command, files_of, finish, flags, toy_sentence, wait_until

SMALL = {name: value for name, value in SMALL_RUN.items() if name != "save_every"} | {"eval_rows": 16}
ARMS = {"a": {}, "same": {}, "masks": {"mask_mix": [1, 0, 0]}}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    rng, path = random.Random(0), tmp_path_factory.mktemp("task") / "train.csv"
    texts = [toy_sentence(rng, 4, 4) for _ in range(60)]
    path.write_text("text,label\n" + "".join(f"{text},{'ba' in text}\n" for text in texts))
    return path


@pytest.fixture(scope="module")
def study(corpus, table, tmp_path_factory):
    """Its folder, its results, the steps that it compiled, and a way to run it again."""
    folder, compiled, compile_step = tmp_path_factory.mktemp("study"), [], Trainer._compile

    def again(arms=ARMS, **changes):
        tasks = {"toy": {"task": "classify", "train": table, "epochs": 1}}
        return bj.ablate(arms, corpus, out=folder, **{"seeds": 2, "tasks": tasks} | SMALL | changes)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Trainer, "_compile", lambda *arguments: compiled.append(arguments) or compile_step(*arguments)
        )
        return folder, again(), compiled, again


def test_identical_arms_differ_by_exactly_zero_though_their_seeds_differ(study):
    folder, results, *_ = study
    same = results.arms[1]["differences"]
    assert {"mlm_loss", "toy_accuracy", "steps_to_loss"} < same.keys()
    assert {tuple(runs.values()) for runs in same.values()} == {(0, 0, 0, "no detectable difference", 2)}
    assert len({trial.scores["mlm_loss"] for trial in results.trials["same"].values()}) == 2
    rows = list(csv.DictReader((folder / "results.csv").read_text().splitlines()))
    assert float(rows[0]["mean"]) == results.arms[0]["mlm_loss"]


def test_seeds_and_arms_with_one_program_share_its_compilation(study):
    assert len(study[2]) == 2  # Pretraining and fine-tuning, for twelve runs.


def test_every_masking_mix_is_scored_on_the_masks_of_evaluate(study, corpus):
    folder, results, *_ = study
    own = bj.evaluate(folder / "runs/masks/seed-1/pretraining", corpus, eval_rows=16)["mlm_loss"]
    assert results.trials["masks"][1].scores["mlm_loss"] == pytest.approx(own, abs=0.01)
    assert results.arms[2]["differences"]["mlm_loss"]["difference"] != 0
    assert list(results.differences) == ["mask_mix"]


def test_a_finished_study_trains_nothing_and_refuses_other_settings(study, table, monkeypatch):
    folder, results, _, again = study
    before = files_of(folder)
    monkeypatch.setattr(Trainer, "steps", None)
    assert again().table == again(seeds=1).table == results.table
    for changes, message in [
        ({"steps": 21}, "steps=20, not 21 for a"),
        ({"arms": ARMS | {"a": {"precision": "float32"}}}, "precision=None, not float32"),
        ({"arms": {"a": {}}}, "a place for same"),
        ({"arms": ARMS | {"masks": {}}}, "its own mask_mix for masks"),
        ({"arms": ARMS | {"a": {"finetune": {"lr": 1}}}}, "lr=None, not 1 for a"),
        (
            {"tasks": {"toy": {"task": "classify", "train": table, "dev": table, "keep_overlap": True}}},
            "keep_overlap=False, not True.*other --train",
        ),
    ]:
        with pytest.raises(bj.UsageError, match=message):
            again(**changes)
    assert files_of(folder) == before


@pytest.mark.slow
def test_objectives_are_compared_only_by_their_tasks(corpus, table, tmp_path, capfd):
    task = ["--task", "toy", str(table), "task=classify", "epochs=1", "--seeds", "1", "--json"]
    cli.main(["ablate", "objectives", str(corpus.path), "--out", str(tmp_path), *flags(SMALL), *task])
    _, alone, ltr, bilstm = json.loads(capfd.readouterr().out)["arms"]
    assert alone["differences"]["mlm_loss"]["verdict"] == "not comparable"
    assert ltr["mlm_loss"] is None and ltr["next_token_loss"] == bilstm["next_token_loss"]
    assert all(arm["differences"]["toy_accuracy"]["difference"] is not None for arm in (alone, ltr, bilstm))
    assert bj.load(tmp_path / "runs/ltr+bilstm/seed-0/toy").config.bilstm
    assert not (tmp_path / "runs/ltr+bilstm/seed-0/pretraining").exists()


def test_an_arm_that_diverges_is_reported_and_the_study_goes_on(corpus, tmp_path):
    bj.register_activation("explosive", lambda x: x + 0 * jnp.log(jnp.abs(x) - 0.15))
    results = bj.ablate({"bad": {"activation": "explosive"}, "a": {}}, corpus, out=tmp_path, seeds=1, **SMALL)
    assert [row.verdict for row in results.table[:2]] == [
        "diverged on 1 of 1 seeds",
        "no baseline to pair with",
    ]


@pytest.mark.slow
def test_the_finetuning_grid_keeps_the_weights_of_its_best_run_alone(run, table, tmp_path, monkeypatch):
    grid = {f"lr{lr}": {"finetune": {"lr": lr, "epochs": 20, "log_every": 40}} for lr in (1e-7, 1e-2, 1e-8)}
    monkeypatch.setitem(STUDIES, "finetuning", lambda _: grid)
    results = bj.ablate(
        "finetuning",
        run,
        out=tmp_path,
        tasks={"classify": {"train": table, "dev": table, "keep_overlap": True}},
    )
    assert [str(path.parent) for path in tmp_path.rglob("checkpoints")] == [results.best]
    assert "lr0.01" in results.best
    assert bj.evaluate(results.best, table)["macro_f1"] == max(
        arm["classify_macro_f1"] for arm in results.arms
    )


def test_the_built_in_arms_are_the_papers():
    base = bj.model_config("base")
    grid = {tuple(arm.finetune.values()) for arm in arms_of("finetuning", base).values()}
    assert grid == {(lr, size, n) for lr in (5e-5, 3e-5, 2e-5) for size in (16, 32) for n in (2, 3, 4)}
    assert arms_of("masking", base)["80-20-0"].pretrain == {"mask_mix": [0.8, 0.2, 0]}
    assert list(arms_of("sizes", bj.model_config("tiny")))[:3] == ["L2-H128", "L1-H128", "L4-H128"]


def test_a_weight_starts_alike_wherever_its_shape_is_the_same():
    def first(heads, **changes):
        return random_weights(abstract_network(bj.model_config(vocab_size=50, width=16, **changes), heads), 3)

    pairs, deep = first(["mlm", "nsp"]), first(["mlm"], layers=3, pooler=False, activation="relu")
    assert "heads.mlm.dense.kernel" in pairs.keys() & deep.keys()
    assert all(np.array_equal(pairs[name], deep[name]) for name in pairs.keys() & deep.keys())
    matrices = [weight.tobytes() for weight in deep.values() if weight.ndim == 2]
    assert len(set(matrices)) == len(matrices)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\ufeff[a]\r\n[b]\r\nwidht = 8\r\n", "the arm b: there is no setting widht. Did you mean width"),
        ("[a]\nfinetune.epoch = 1", "the arm a: there is no setting epoch"),
        ("width = 8", "width must be an arm"),
        ('["../up"]', "cannot name an arm"),
        ("[a]\n[A]", "twice"),
        ("[a]\nseed = 1", "all arms share theirs"),
        ('[a]\npretrained = "b"\n[b]', "must name an earlier arm"),
        ("[a", "not valid TOML"),
        ("", "between 1 and 200 arms"),
    ],
)
def test_a_mistake_in_a_study_shows_before_anything_is_written(corpus, tmp_path, text, message):
    (tmp_path / "study.toml").write_bytes(text.encode())
    with pytest.raises(bj.UsageError, match=message):
        bj.ablate(tmp_path / "study.toml", corpus, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_two_functions_of_one_name_are_not_taken_for_each_other(corpus, tmp_path):
    def sloped(slope):
        def leaky(x):
            return jnp.maximum(x, slope * x)

        return {"activation": leaky}

    with pytest.raises(bj.UsageError, match="two activations are named leaky"):
        bj.ablate({"a": sloped(0.1), "b": sloped(0.2)}, corpus, out=tmp_path)


def test_a_mistake_in_a_tasks_file_shows_before_any_pretraining(corpus, tmp_path):
    with pytest.raises(bj.UsageError, match=r"the task ner: .*missing\.txt"):
        bj.ablate("masking", corpus, out=tmp_path / "out", tasks={"ner": {"train": tmp_path / "missing.txt"}})
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_study_that_is_killed_and_given_more_seeds_ends_in_the_same_table(corpus, tmp_path):
    (tmp_path / "study.toml").write_text('[gelu]\n[relu]\nactivation = "relu"')
    settings = SMALL | {"steps": 200, "save_every": 50, "recipe": "fast"}
    arguments = ["ablate", tmp_path / "study.toml", corpus.path, *flags(settings), "--out"]
    whole, _ = finish(command(*arguments, tmp_path / "whole", "--seeds", 2))
    for seeds, sign in (1, "relu/seed-0/pretraining/checkpoints/50"), (2, "gelu/seed-1/pretraining/run.json"):
        with command(*arguments, tmp_path / "killed", "--seeds", seeds) as process:
            wait_until((tmp_path / "killed/runs" / sign).exists, process)
            process.kill()
    assert finish(command(*arguments, tmp_path / "killed", "--seeds", 2))[0] == whole
    assert len({(tmp_path / name / "results.csv").read_bytes() for name in ("whole", "killed")}) == 1
