"""What runs and studies have left in their folders, finished or not."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from etils.epath import Path

from bertjax.errors import require
from bertjax.storage import resuming, runs
from bertjax.storage.migrations import upgrade_study
from bertjax.system.files import read_manifest
from bertjax.training.reporting.metrics import Record, read_records, read_result

FORMAT_VERSION = 2
MANIFEST = "study.json"
PRETRAINING = "pretraining"
_NOT_SCORES = "step", "tokens_per_second", "scored_on", "diverged"
_NOT_SETTINGS = (
    "format_version",
    "head_names",
    "start_len",
    "activation_values",
    "tokenizer",
    "first_loss",
    "seed",
    "split_specials",
    "seen_columns",
)


@dataclass(frozen=True)
class Trial:
    """One seed of one arm."""

    settings: dict[str, Any]
    records: list[Record]
    scores: dict[str, float] = field(default_factory=dict)
    scored_on: dict[str, Any] = field(default_factory=dict)
    """For each score, the data behind it. Scores compare only where that is the same."""
    diverged: bool = False

    def curve(self, name: str) -> tuple[list[int], list[float]]:
        records = [record for record in self.records if name in record]
        return [record["step"] for record in records], [record[name] for record in records]

    @property
    def activations(self) -> dict[str, dict[str, Any]]:
        """The latest diagnostics, by layer."""
        return next(
            (record["activations"] for record in reversed(self.records) if "activations" in record), {}
        )


Arms = dict[str, dict[int, Trial]]
"""By name, then by seed."""


def run_folder(study: Path, arm: str, seed: int, part: str) -> Path:
    return study / "runs" / arm / f"seed-{seed}" / part


def is_study(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


def read_run(folder: Path) -> tuple[int, Trial]:
    """With its seed."""
    require(runs.is_run(folder), f"{folder} is neither a run nor a study.")
    manifest = runs.read_run_manifest(folder)
    seed = manifest.get("rows", manifest)["seed"]
    settings = resuming.flat({name: value for name, value in manifest.items() if name != "settings"})
    result, records = read_result(folder) or {}, read_records(folder)
    if settings.get("objective") == "ltr":  # Its loss is no masked-word loss.
        result, *records = (_renamed(record, "mlm_", "next_token_") for record in (result, *records))
    scores = {name: score for name, score in result.items() if name not in _NOT_SCORES}
    if "mlm_loss" in scores:
        scores["perplexity"] = math.exp(scores["mlm_loss"])
    shown = {name: value for name, value in settings.items() if name not in _NOT_SETTINGS}
    scored_on = dict.fromkeys(scores, result.get("scored_on"))
    return seed, Trial(shown, records, scores, scored_on, "diverged" in result)


def _renamed(record: Record, old: str, new: str) -> Record:
    return {name.replace(old, new): value for name, value in record.items()}


def read_study_manifest(folder: Path) -> dict[str, Any]:
    """In today's format."""
    manifest = read_manifest(folder / MANIFEST, FORMAT_VERSION)
    upgrade_study(manifest)
    return manifest


def read_study(folder: Path) -> tuple[dict[str, Any], Arms]:
    """With its manifest."""
    manifest = read_study_manifest(folder)
    arms: Arms = {name: {} for name in manifest["arms"]}
    for name, arm in manifest["arms"].items():
        for seed in manifest["seeds"]:
            first = run_folder(folder, arm["pretrained"] or name, seed, PRETRAINING)
            trial = read_run(first)[1] if runs.is_run(first) else None
            for task in manifest["tasks"]:
                if runs.is_run(tuned := run_folder(folder, name, seed, task)):
                    trial = _with_task(trial, task, read_run(tuned)[1])
            if trial:
                tuning = arm["stated"] if arm["pretraining"] else {}
                arms[name][seed] = replace(trial, settings=trial.settings | tuning)
    return manifest, arms


def _with_task(trial: Trial | None, task: str, tuned: Trial) -> Trial:
    """With the task's main score, and any accuracy. Without pretraining, the curves are the fine-tuning's."""
    trial = trial or Trial(tuned.settings, tuned.records)
    main = {
        f"{task}_{name}": score
        for n, (name, score) in enumerate(tuned.scores.items())
        if not n or name == "accuracy"
    }
    return replace(trial, scores=trial.scores | main, diverged=trial.diverged or tuned.diverged)
