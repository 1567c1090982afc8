"""Arms side by side: each score's mean, and its difference from the baseline's."""

import csv
import io
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from etils.epath import Path

from bertjax.config.documentation import documented
from bertjax.config.merit import lower_is_better
from bertjax.errors import require
from bertjax.lab.page import Content, fragment
from bertjax.lab.significance import paired_difference, steps_to_reach
from bertjax.lab.trials import Arms, Trial, is_study, read_run, read_study
from bertjax.system.files import PathLike, as_path

_STEPS = "steps_to_loss"
_MINOR = "mlm_accuracy", "nsp_loss", "next_token_accuracy"
"""Left to the JSON, for a shorter table."""


class Row(NamedTuple):
    measure: str
    arm: str
    seeds: int
    mean: float | None
    difference: float | None = None
    low: float | None = None
    high: float | None = None
    verdict: str = ""


@documented
@dataclass(frozen=True, repr=False)
class Results:
    """A table of scores by arm, which prints as text and shows in a notebook as a page."""

    title: str
    """The study's name."""
    trials: Arms
    """Each run's records and scores, by arm and seed. The first arm is the baseline."""
    stated_loss: float | None = None
    """The held-out loss to which steps are counted, if one was given."""
    best: str | None = None
    """The folder of a fine-tuning grid's best run."""

    @cached_property
    def _baseline(self) -> dict[int, Trial]:
        return next(iter(self.trials.values()))

    @cached_property
    def loss_name(self) -> str | None:
        """The baseline's held-out loss."""
        records = [record for trial in self._baseline.values() for record in trial.records]
        return next(
            (n for n in ("mlm_loss", "next_token_loss", "loss") if any(n in r for r in records)), None
        )

    @cached_property
    def target_loss(self) -> float | None:
        """Unless one is stated, the baseline's half way through its run."""
        name = self.loss_name or ""
        curves = [trial.curve(name) for trial in self._baseline.values() if name in trial.scores]
        halves = [np.interp(steps[-1] / 2, steps, losses) for steps, losses in curves if len(steps) > 2]
        return self.stated_loss or (float(np.mean(halves)) if halves else None)

    def _with_steps(self, trial: Trial) -> Trial:
        name = self.loss_name or ""
        if self.target_loss is None or name not in trial.scores:
            return trial
        steps = steps_to_reach(self.target_loss, *trial.curve(name))
        scores = trial.scores | {_STEPS: steps}
        return replace(trial, scores=scores, scored_on=trial.scored_on | {_STEPS: trial.scored_on[name]})

    @cached_property
    def _rows(self) -> list[Row]:
        arms = {
            n: {seed: self._with_steps(trial) for seed, trial in arm.items()}
            for n, arm in self.trials.items()
        }
        measures = {name: None for arm in arms.values() for trial in arm.values() for name in trial.scores}
        first = next(iter(arms.values()))
        rows = (_row(measure, name, arm, first) for measure in measures for name, arm in arms.items())
        return [row for row in rows if row.seeds or row.verdict]

    @property
    def table(self) -> list[Row]:
        """`pandas.DataFrame(results.table)` makes a data frame of it."""
        sized = self.differences.keys() & {"layers", "width"}
        left_out = _MINOR if sized else (*_MINOR, "perplexity")
        return [row for row in self._rows if row.measure not in left_out]

    @cached_property
    def differences(self) -> dict[str, list[Any]]:
        """The settings that differ, with each arm's value."""
        arms = [next((trial.settings for trial in arm.values()), None) for arm in self.trials.values()]
        names = {name: None for arm in arms for name in arm or ()}
        differing = [n for n in names if len({repr(arm.get(n)) for arm in arms if arm is not None}) > 1]
        return {name: [(arm or {}).get(name) for arm in arms] for name in differing}

    @property
    def arms(self) -> list[dict[str, Any]]:
        """Each arm's `name`, its mean scores, and their `differences` from the baseline's."""
        arms: dict[str, Any] = {n: {"name": n, "mlm_loss": None, "differences": {}} for n in self.trials}
        for row in self._rows:
            arms[row.arm][row.measure] = row.mean
            arms[row.arm]["differences"][row.measure] = dict(list(row._asdict().items())[4:], seeds=row.seeds)
        return list(arms.values())

    @property
    def notes(self) -> list[str]:
        diverged = any(trial.diverged for arm in self.trials.values() for trial in arm.values())
        notes = {
            "Differences are from the first arm, paired by seed. Intervals are 95%, each by itself, so about "
            "one in twenty would exclude zero by chance.": len(self.trials) > 1,
            f"{_STEPS} counts the steps to a held-out {self.loss_name} of {self.target_loss or 0:.3f}.": any(
                row.measure == _STEPS for row in self._rows
            ),
            "Scores on other held-out data, as with another objective or length, are not compared. Compare "
            "such arms by fine-tuning them.": any(row.verdict == "not comparable" for row in self._rows),
            f"The best run is {self.best}. The dev data chose it, so its score is a little high.": self.best,
            "No run has finished yet." + (" Some have diverged." if diverged else ""): not self._rows,
        }
        return [text for text, applies in notes.items() if applies]

    def cells(self) -> list[list[str]]:
        """The table as text, under its header."""
        lines = [["Measure", "Arm", "Seeds", "Mean", "Difference", "95% interval", "Verdict"]]
        for row in self.table:
            form = ",.0f" if row.measure == _STEPS else ".1f" if row.measure == "perplexity" else ".4f"
            mean = "" if row.mean is None else format(row.mean, form)
            gap, low, high = ("" if value is None else format(value, f"+{form}") for value in row[4:7])
            lines.append(
                [row.measure, row.arm, str(row.seeds), mean, gap, low and f"{low} to {high}", row.verdict]
            )
        return lines

    def csv(self) -> str:
        def inert(cell: Any) -> Any:
            """A spreadsheet would take it for a formula."""
            return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+@-]", cell) else cell

        text = io.StringIO()
        csv.writer(text).writerows([Row._fields, *(map(inert, row) for row in self.table)])
        return text.getvalue()

    def __repr__(self) -> str:
        cells = self.cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
        return "\n".join([*lines, "", *self.notes]).strip()

    def figures(self) -> dict[str, Any]:
        """Matplotlib figures, by title."""
        from bertjax.lab.plots import figures

        return figures(self.trials, self.loss_name)

    def content(self) -> Content:
        """For a page."""
        return Content(
            self.title,
            self.cells(),
            self.csv(),
            self.notes,
            list(self.trials),
            self.differences,
            self.figures(),
            several_seeds=any(len(arm) > 1 for arm in self.trials.values()),
        )

    def _repr_html_(self) -> str:
        return fragment(self.content())


def _row(measure: str, name: str, arm: dict[int, Trial], baseline: dict[int, Trial]) -> Row:
    def scores(trials: dict[int, Trial]) -> tuple[dict[int, float], str]:
        """By seed, and why they have no mean. One of only the seeds that did well would flatter the arm."""
        found = {seed: trial.scores[measure] for seed, trial in trials.items() if measure in trial.scores}
        faults = {
            "diverged": sum(trial.diverged for seed, trial in trials.items() if seed not in found),
            "not reached": list(found.values()).count(np.inf),
            "reached before the first score": list(found.values()).count(-np.inf),
        }
        return found, next((f"{what} on {n} of {len(trials)} seeds" for what, n in faults.items() if n), "")

    (ours, fault), (theirs, baseline_fault) = scores(arm), scores(baseline)
    paired = [] if baseline_fault else [seed for seed in ours if seed in theirs]
    values = [ours[seed] for seed in paired or ours]
    row = Row(measure, name, len(values), float(np.mean(values)) if values and not fault else None)
    if any(arm[n].scored_on.get(measure) != baseline[n].scored_on.get(measure) for n in paired):
        return Row(measure, name, 0, None) if measure == _STEPS else row._replace(verdict="not comparable")
    if fault or not values:
        return row._replace(verdict=fault)
    if arm is baseline or not paired:
        return row._replace(verdict="baseline" if arm is baseline else "no baseline to pair with")
    return Row(
        *row[:4], *paired_difference(values, [theirs[seed] for seed in paired], lower_is_better(measure))
    )


Runs = PathLike | Sequence[PathLike] | Mapping[str, Sequence[PathLike]]


def compare(runs: Runs, target_loss: float | None = None) -> Results:
    """The results of `runs`: a study's folder, runs' folders, or a dict of those by arm.

    The first is the baseline. In a list, runs that differ only in their seed form one arm. The steps to the
    held-out loss `target_loss` are counted.
    """
    if isinstance(runs, Mapping):
        return Results("Runs", {name: _arm(name, run) for name, run in runs.items()}, target_loss)
    folders = [as_path(run) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    require(folders, "give at least one run or a study.")
    if any(map(is_study, folders)):
        require(len(folders) == 1, "a study is reported alone. Give one study, or any number of runs.")
        manifest, arms = read_study(folders[0])
        best = manifest.get("best") and os.fspath(folders[0] / manifest["best"])
        return Results(manifest["name"], arms, target_loss or manifest["target_loss"], best)
    return Results("Runs", _by_settings(folders), target_loss)


def _arm(name: str, folders: Sequence[PathLike]) -> dict[int, Trial]:
    require(not isinstance(folders, str | os.PathLike), f"give {name} a list of runs, one for each seed.")
    arm = dict(read_run(as_path(folder)) for folder in folders)
    require(len(arm) == len(folders), f"two runs of {name} have the same seed.")
    return arm


def _by_settings(folders: list[Path]) -> Arms:
    arms: Arms = {}
    for folder in folders:
        seed, trial = read_run(folder)
        # The settings of a user's own model do not describe it.
        alike = (
            arm
            for arm in arms.values()
            if "own_model" not in trial.settings
            and seed not in arm
            and next(iter(arm.values())).settings == trial.settings
        )
        (next(alike, None) or arms.setdefault(os.fspath(folder), {}))[seed] = trial
    return arms
