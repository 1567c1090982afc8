"""A run's folder: everything needed to use it or resume it. docs/formats.md describes the files."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any

import numpy as np
from etils.epath import Path

from bertjax import hosts
from bertjax.config import ModelConfig, RowConfig, TaskConfig
from bertjax.errors import UsageError, require
from bertjax.files import (
    is_local,
    locked,
    new_folder,
    read_manifest,
    require_unused,
    unless_left_empty,
    write_json,
)
from bertjax.messages import log
from bertjax.model.activations import sample_values
from bertjax.model.heads import Network, abstract_network
from bertjax.presets import FinetuneRecipe, Recipe
from bertjax.tokenizer import Tokenizer
from bertjax.training import checkpoint
from bertjax.training.sharding import Layout
from bertjax.weights import weights_of, with_weights

FORMAT_VERSION = 1
MANIFEST = "run.json"
CORPUS = "corpus"
"""Where a run that was given raw text keeps it, prepared."""
_LOCK = ".lock"
_BESIDE = CORPUS, _LOCK
"""What a folder may hold before it is a run."""
_DATA = {
    "corpus": "another corpus",
    "train": "other --train data",
    "dev": "other dev data",
    "start": "another MODEL",
    "activation_values": "another function under the activation's name",
    "first_loss": "another model, loss or score",
}
_SAMPLED = {"activation_values": 1e-3, "first_loss": 2e-5}
"""Numbers that stand for a function, and how far another machine's rounding may move them."""


def is_run(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


@contextmanager
def claimed(folder: Path, manifest: str = MANIFEST) -> Iterator[None]:
    """For all hosts: a folder that has that file or is unused, and that no other command trains in."""
    with ExitStack() as claim:
        hosts.on_first(lambda: claim.enter_context(_lock(folder, manifest)))
        yield


@contextmanager
def _lock(folder: Path, manifest: str) -> Iterator[None]:
    """The system's own lock, which ends with its process. A bucket has none."""
    if not (folder / manifest).exists():
        require_unused(folder, _BESIDE)
    if not is_local(folder):
        yield
        return
    with unless_left_empty(folder), locked(folder / _LOCK, f"another command is training in {folder}."):
        try:
            yield
        finally:
            if not (folder / manifest).exists():
                (folder / _LOCK).unlink(missing_ok=True)


def open_run(
    folder: Path,
    recipe: Recipe | FinetuneRecipe,
    heads: tuple[str, ...],
    tokenizer: Tokenizer,
    start_len: int,
    **fingerprints: Any,
) -> None:
    """Creates the run. Each host checks that it is its own, from the same data and initial weights."""
    described = asdict(recipe) | fingerprints

    def create() -> None:
        if is_run(folder):
            return
        header = {
            "format_version": FORMAT_VERSION,
            "tokenizer": tokenizer.fingerprint,
            "head_names": heads,
            "start_len": start_len,
            "activation_values": sample_values(recipe.model.activation),
        }
        with new_folder(folder, MANIFEST, _BESIDE) as staging:
            tokenizer.save(staging)
            write_json(staging / MANIFEST, header | described)

    hosts.on_first(create)
    hosts.together(lambda: _require_same(folder, described))


def open_own_run(folder: Path, described: dict[str, Any]) -> None:
    """The same for a user's own model, which is known by its untrained losses and scores."""
    header = {"format_version": FORMAT_VERSION}
    hosts.on_first(lambda: None if is_run(folder) else write_json(folder / MANIFEST, header | described))
    hosts.together(lambda: _require_same(folder, described))


def _kind(manifest: dict[str, Any]) -> str:
    return "`train`" if "own_model" in manifest else "fine-tuning" if "task" in manifest else "pretraining"


def _require_same(folder: Path, described: dict[str, Any]) -> None:
    require(is_run(folder), f"{folder} is not shared by all hosts. Use gs:// or a shared disk for --out.")
    manifest = _manifest(folder)
    kind, found = _kind(manifest), changes(manifest, described)
    require(kind == _kind(described), f"{folder} holds a {kind} run. Choose another --out.")
    reusable = kind == "pretraining" and checkpoint.latest_step(folder)
    keep = f", with --init {folder} to keep its weights" if reusable else ""
    require(not found, f"{folder} was started with {'; '.join(found)}. Use another --out{keep}.")


def changes(before: dict[str, Any], now: dict[str, Any], both_ways: bool = False) -> list[str]:
    """In words, those of `now`'s settings that were otherwise. With `both_ways`, also those that it lacks."""
    before, now = flat(before), flat(now)
    pairs = {name: (before.get(name), now.get(name)) for name in (before | now if both_ways else now)}
    return [_change(name, *each) for name, each in pairs.items() if not _same(name, *each)]


def _same(name: str, before: Any, now: Any) -> bool:
    if name in _SAMPLED and np.shape(before) == np.shape(now):
        return np.allclose(before, now, _SAMPLED[name], _SAMPLED[name])
    return bool(before == now)


def _manifest(folder: Path) -> dict[str, Any]:
    manifest = read_manifest(folder / MANIFEST, FORMAT_VERSION)
    if name := manifest.get("model", {}).get("activation"):
        require(
            _same("activation_values", manifest["activation_values"], sample_values(name)),
            f"{folder} was trained with another function than the one now registered as {name}.",
        )
    return manifest


def flat(settings: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            found |= flat(value)
        else:
            found[name] = list(value) if isinstance(value, tuple) else value  # As JSON gives it back.
    return found


def _change(name: str, before: Any, now: Any) -> str:
    if name in _DATA:
        return _DATA[name]
    if name == "init":
        return "no --init" if before is None else "--init" if now is None else "another --init"
    return f"{name}={before}, not {now}"


def load_run(folder: Path) -> tuple[Network, Tokenizer, TaskConfig | None, int, int]:
    """The fields of a `Bert`, at the best checkpoint or else the latest."""
    manifest = _manifest(folder)
    require("model" in manifest, f"{folder} holds your own model. The same `train` call returns it.")
    tokenizer = Tokenizer.load(folder)
    require(
        tokenizer.fingerprint == manifest["tokenizer"], f"the tokenizer in {folder} is not the run's own."
    )
    step, steps = checkpoint.latest_step(folder), manifest["optimizer"]["steps"]
    require(step, f"{folder} has no checkpoint: it has not saved one yet, or its study kept a better run.")
    unfinished = step < steps
    task = TaskConfig(**manifest["task"]) if "task" in manifest else None
    network = abstract_network(ModelConfig(**manifest["model"]), manifest["head_names"])
    like = Layout.of_this_host().abstract({"weights": weights_of(network)})
    try:
        step, _ = checkpoint.best_of(folder, step) or (step, None)
        weights = checkpoint.restore(folder, step, like)["weights"]
    except UsageError as error:
        raise UsageError(
            f"{error} If there is an earlier one, its training command goes on from that."
        ) from error
    if unfinished:
        log.warning("%s is unfinished: these are its weights after step %d of %d.", folder, step, steps)
    in_phase2 = step > steps - (manifest.get("phase2_steps") or 0)
    seq_len = manifest["phase2_seq_len"] if in_phase2 else RowConfig(**manifest.get("rows", {})).seq_len
    lengths = (task.max_len,) if task else (seq_len, manifest["rows"]["seq_len"])
    return with_weights(network, weights), tokenizer, task, seq_len, max(manifest["start_len"], *lengths)
