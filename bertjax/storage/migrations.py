"""The descriptions of runs and studies that earlier releases stored, in today's format.

A new field of a config needs nothing here if its default is what runs did before it existed.
"""

from dataclasses import asdict, fields
from typing import Any

from bertjax.config.schema import HeadStart, ModelConfig, OptimizerConfig, RowConfig, TaskConfig
from bertjax.config.validation import Settings

SECTIONS: dict[str, type[Settings]] = {
    "model": ModelConfig,
    "rows": RowConfig,
    "task": TaskConfig,
    "optimizer": OptimizerConfig,
    "head_start": HeadStart,
}
"""The parts of a recipe that are configs."""
_FORMAT_1_READING = {"keep_overlap": True, "literal_labels": True}
Json = dict[str, Any]


def upgrade_run(run: Json) -> None:
    if run["format_version"] == 1:
        run["settings"] = _pretraining_settings(run) if "rows" in run else {}
        if task := run.get("task"):
            task.pop("multi_label", None)  # It was never trained.
            task["metric"] = _ranking(task["name"])
            run["settings"], run["split_specials"] = dict(_FORMAT_1_READING), True
    _fill_in(run)


def upgrade_study(study: Json) -> None:
    if study["format_version"] == 1:
        study["settings"] = {"target_loss": study["target_loss"]}
        for arm in study["arms"].values():
            arm["own"], arm["pretraining"] = [], arm["pretraining"] and _nested(arm["pretraining"])
        recipes = {
            arm["pretraining"]["settings"]["recipe"] for arm in study["arms"].values() if arm["pretraining"]
        }
        if len(recipes) == 1:
            study["settings"]["recipe"] = recipes.pop()
        for task in study["tasks"].values():
            if task["dropout"] is None:  # Stated, it applies to attention too, as it then did.
                task["dropout"] = ModelConfig.dropout
            task |= _FORMAT_1_READING | {"metric": _ranking(task["task"])}
            task["stride"] = task["stride"] if task["task"].startswith(("squad", "ner")) else None
    for arm in study["arms"].values():
        _fill_in(arm["pretraining"])


def _fill_in(described: Json) -> None:
    """Gives each config the fields that it did not have yet."""
    for name, config in SECTIONS.items():
        if described.get(name):
            described[name] = asdict(config.given(described[name]))


def _ranking(task: str) -> str | None:
    return "accuracy" if task == "classify" else None


def _pretraining_settings(recipe: Json) -> Json:
    return {"recipe": "fast" if recipe["optimizer"]["position_rate"] < 1 else "paper"}


def _nested(flat: Json) -> Json:
    """Format 1 kept an arm's recipe by the last part of each name."""
    flat = flat | {"seed": 0}
    recipe: Json = {"head_start": None}
    for name, config in SECTIONS.items():
        if values := {field.name: flat.pop(field.name) for field in fields(config) if field.name in flat}:
            recipe[name] = values
    scoring = {name: flat.pop(name) for name in ("eval_every", "eval_rows")}
    return flat | recipe | {"settings": _pretraining_settings(recipe) | scoring}
