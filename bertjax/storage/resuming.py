"""What a resumed run is set to: its own recipe, and the settings that it was started with.

Today's defaults play no part. What the user states again must agree with the recipe.
"""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields
from typing import Any

import numpy as np

from bertjax.config.defaults import SIZES
from bertjax.config.schema import ModelConfig
from bertjax.config.validation import Settings
from bertjax.storage.migrations import SECTIONS

Json = dict[str, Any]
_OF_THIS_COMMAND = "coordinator", "num_processes", "process_id", "fsdp", "accumulate", "remat", "profile"
"""Not kept, since the next command may have other devices."""
_ONLY_IN_SETTINGS = "recipe", "new_vocabulary", "negatives"
"""They decide the mathematics, but are not in the recipe."""
_DATA = {
    "corpus": "another corpus",
    "train": "other --train data",
    "dev": "other dev data",
    "unlabelled": "other --unlabelled text",
    "start": "another MODEL",
    "miner": "another --embedder",
    "activation_values": "another function under the activation's name",
    "first_loss": "another model, loss or score",
}
_SAMPLED = {"activation_values": 1e-3, "first_loss": 2e-5}
"""Numbers that stand for a function, and how far another machine's rounding may move them."""


def stated_in(settings: Mapping[str, Any]) -> Json:
    """Without those that are left open, and as they would be stored."""
    return {name: plain(value) for name, value in settings.items() if value is not None}


def to_keep(settings: Settings | Json) -> Json:
    values = settings if isinstance(settings, dict) else asdict(settings)
    return {name: value for name, value in values.items() if name not in _OF_THIS_COMMAND}


def recipe_of[Stored](run: Json, kind: type[Stored]) -> Stored:
    """A `Recipe` or a `FinetuneRecipe`."""
    values = {field.name: run[field.name] for field in fields(kind) if field.name in run}  # type: ignore[arg-type]
    configs = {name: SECTIONS[name](**values[name]) for name in SECTIONS if values.get(name)}
    return kind(**values | configs)


def settings_of[Kind: Settings](run: Json | None, kind: type[Kind], stated: Json) -> Kind:
    """Those that are stated, and for the rest the run's own, if there is a run."""
    return kind.given(run["settings"] | _fixed(run, kind) | stated if run else stated)


def conflicts(run: Json, kind: type[Settings], stated: Json) -> list[str]:
    """In words, where what is stated is not what the run was started with."""
    fixed, asked = _fixed(run, kind), dict(stated)
    fixed |= {name: run["settings"][name] for name in _ONLY_IN_SETTINGS if name in run["settings"]}
    if asked.get("size") in SIZES and asked["size"] != run["settings"].get("size"):
        asked = dict(zip(("layers", "width"), SIZES[asked["size"]], strict=True)) | asked
    if isinstance(asked.get("candidates"), int) and asked["candidates"] >= run["model"]["vocab_size"]:
        asked["candidates"] = 0
    if asked.get("features"):
        asked["features"] = ModelConfig(**run["model"]).layer_numbers(asked["features"])
    return changes(fixed, {name: asked[name] for name in fixed if name in asked})


def _fixed(run: Json, kind: type[Settings]) -> Json:
    """The recipe's values for the settings of the same names."""
    values = {name: value for section in SECTIONS for name, value in (run.get(section) or {}).items()}
    values |= {name: value for name, value in run.items() if name not in SECTIONS}
    names = {field.name for field in fields(kind)}
    return {name: value for name, value in values.items() if name in names}


def changes(before: Json, now: Json, both_ways: bool = False) -> list[str]:
    """In words, those of `now`'s values that were otherwise. With `both_ways`, also those that it lacks."""
    before, now = dict(_by_path(before)), dict(_by_path(now))
    paths = list(before | now if both_ways else now)
    return [
        _change(name, before.get(path), now.get(path))
        for path, name in zip(paths, _short_names(paths), strict=True)
        if not _same(name, before.get(path), now.get(path))
    ]


def flat(settings: Json) -> Json:
    """Nested values by the last part of their path, or by all of it where that is not enough."""
    values = dict(_by_path(settings))
    return dict(zip(_short_names(list(values)), values.values(), strict=True))


def plain(value: Any) -> Any:
    """As JSON gives it back."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return [plain(item) for item in value] if isinstance(value, tuple | list) else value


def _by_path(settings: Json, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _by_path(value, f"{prefix}{name}.")
        else:
            yield prefix + name, plain(value)


def _short_names(paths: list[str]) -> list[str]:
    lasts = [path.rpartition(".")[2] for path in paths]
    return [last if lasts.count(last) == 1 else path for path, last in zip(paths, lasts, strict=True)]


def _same(name: str, before: Any, now: Any) -> bool:
    if name in _SAMPLED and np.shape(before) == np.shape(now):
        return np.allclose(before, now, _SAMPLED[name], _SAMPLED[name])
    return bool(before == now)


def _change(name: str, before: Any, now: Any) -> str:
    if name in _DATA:
        return _DATA[name]
    if name in ("init", "teacher"):
        return f"no --{name}" if before is None else f"--{name}" if now is None else f"another --{name}"
    return f"{name}={before}, not {now}"
