import base64
import json
import re
import shutil

import pytest

import bertjax as bj
from bertjax import cli
from bertjax.lab.results import Results
from bertjax.lab.trials import Trial
from tests.helpers import SMALL_RUN


@pytest.fixture(scope="module")
def runs(corpus, run, tmp_path_factory):
    """Two seeds at each of two rates."""
    folder = tmp_path_factory.mktemp("runs")
    for name, changes in {"a1": {"seed": 1}, "b0": {"lr": 0.01}, "b1": {"lr": 0.01, "seed": 1}}.items():
        bj.pretrain(corpus, out=folder / name, **SMALL_RUN, **changes, diagnostics=name == "b0")
    return [run, *sorted(folder.iterdir())]


def test_runs_that_differ_only_in_their_seed_form_an_arm_with_a_band(runs, tmp_path, capsys):
    cli.main(["report", *map(str, runs), "--out", str(tmp_path / "r.html"), "--json"])
    first, second = json.loads(capsys.readouterr().out)["arms"]
    losses = [json.loads((run / "result.json").read_text())["mlm_loss"] for run in runs]
    assert first["mlm_loss"] == pytest.approx(sum(losses[:2]) / 2)
    assert second["differences"]["mlm_loss"]["difference"] == pytest.approx(
        (sum(losses[2:]) - sum(losses[:2])) / 2
    )
    page = (tmp_path / "r.html").read_text()
    assert page.count("<img") == 4 and "<th>lr</th>" in page
    assert {address[:5] for address in re.findall(r'(?:src|href)="([^"]*)', page)} == {"data:"}
    held_out = bj.compare(runs).figures()["Learning"].axes[1]
    band = held_out.collections[0].get_paths()[0].vertices[:, 1]
    assert [band.min(), band.max()] == sorted(losses[:2])


def test_a_name_stays_text_in_the_page_its_plots_and_its_csv(runs, tmp_path):
    name = '=1+1<script>"$\\bad{$'
    bj.report({name: runs[:2], "b": runs[2:]}, out=tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page
    assert b",\"'=1+1" in base64.b64decode(re.search(r"text/csv;base64,([^\"]*)", page)[1])


def test_a_report_replaces_only_a_report_and_takes_unfinished_runs(run, tmp_path):
    shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("result.json"))
    for source in run, tmp_path / "run":
        bj.report(source, out=tmp_path / "r.html")
    assert "No run has finished yet" in (tmp_path / "r.html").read_text()
    (tmp_path / "mine.html").write_text("<!doctype html>")
    with pytest.raises(bj.UsageError, match="is not a report"):
        bj.report(run, out=tmp_path / "mine.html")
    with pytest.raises(bj.UsageError, match="neither a run nor a study"):
        bj.report(tmp_path, out=tmp_path / "new.html")


def verdicts(measure, baseline, arm):
    """Each is a score for each seed, with None for a run that diverged."""
    trials = [
        {
            seed: Trial({}, [], {} if score is None else {measure: score}, diverged=score is None)
            for seed, score in enumerate(scores)
        }
        for scores in (baseline, arm)
    ]
    return [(row.seeds, row.verdict) for row in Results("", dict(zip("ab", trials, strict=True))).table]


@pytest.mark.parametrize(
    ("measure", "verdict"),
    [("rmse", "worse"), ("error_rate", "worse"), ("loss_exact_match", "better"), ("wer", "higher")],
)
def test_a_higher_score_is_called_better_only_where_it_is(measure, verdict):
    assert verdicts(measure, [1, 1.1], [2, 2.11])[1] == (2, verdict)


def test_seeds_that_diverged_are_never_left_out_of_a_comparison():
    assert verdicts("loss", [5, 5.1, None], [4, 4.11, 9]) == [
        (2, "diverged on 1 of 3 seeds"),
        (3, "no baseline to pair with"),
    ]
    assert verdicts("loss", [5, 5.1], [4, 4.11, 9])[1] == (2, "better")
