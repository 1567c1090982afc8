import json
from dataclasses import replace

import pytest

import bertjax as bj
from bertjax.cli import main
from bertjax.config import defaults
from bertjax.storage import resuming
from tests.helpers import SMALL_RUN, assert_trees_close, cut_back, saved_steps, weights


def test_what_is_unstated_is_the_runs_own_though_defaults_have_changed_and_fields_are_new(
    run, corpus, tmp_path, monkeypatch
):
    folder = cut_back(run, tmp_path / "run", 10)
    manifest = json.loads((folder / "run.json").read_text())
    del manifest["model"]["head_dropout"], manifest["optimizer"]["l2"], manifest["settings"]["keep"]
    (folder / "run.json").write_text(json.dumps(manifest))
    monkeypatch.setitem(defaults.RECIPES, "standard", replace(defaults.RECIPES["fast"]))
    main(["pretrain", str(corpus.path), "--out", str(folder)])
    assert_trees_close(weights(folder), weights(run), 0)
    assert saved_steps(folder) == saved_steps(run)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--steps 10000", "steps=20, not 10000"),
        ("--recipe fast", "recipe=standard, not fast"),
        ("--size tiny", "layers=1, not 2; width=32, not 128"),
        ("--whole-word", "whole_word=False, not True"),
    ],
)
def test_what_is_stated_must_be_the_runs_own_even_if_it_is_a_default(run, corpus, capsys, flags, message):
    with pytest.raises(SystemExit):
        main(["pretrain", str(corpus.path), "--out", str(run), *flags.split()])
    assert message in capsys.readouterr().err


def test_the_initial_model_is_not_needed_once_there_is_a_checkpoint(run, toy_file, tmp_path):
    whole = bj.pretrain(toy_file, out=tmp_path / "whole", init=run, **SMALL_RUN)
    resumed = bj.pretrain(toy_file, out=cut_back(tmp_path / "whole", tmp_path / "cut", 10))
    assert_trees_close(weights(resumed), weights(whole), 0)
    with pytest.raises(bj.UsageError, match="started with --init"):
        bj.pretrain(toy_file, out=cut_back(tmp_path / "whole", tmp_path / "none", 0))


def test_nested_settings_of_one_name_are_told_apart():
    before, now = ({"a": {"seed": seed}, "b": {"seed": 5}} for seed in (1, 2))
    assert resuming.changes(before, now) == ["a.seed=1, not 2"]
