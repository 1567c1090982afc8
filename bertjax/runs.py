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
}


def is_run(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """For all hosts: a folder that is a run or can become one, and that no other command trains in."""
    with ExitStack() as claim:
        hosts.on_first(lambda: claim.enter_context(_lock(folder)))
        yield


@contextmanager
def _lock(folder: Path) -> Iterator[None]:
    """The system's own lock, which ends with its process. A bucket has none."""
    if not is_run(folder):
        require_unused(folder, _BESIDE)
    if not is_local(folder):
        yield
        return
    with unless_left_empty(folder), locked(folder / _LOCK, f"another command is training in {folder}."):
        try:
            yield
        finally:
            if not is_run(folder):
                (folder / _LOCK).unlink(missing_ok=True)


def open_run(
    folder: Path,
    recipe: Recipe | FinetuneRecipe,
    heads: tuple[str, ...],
    tokenizer: Tokenizer,
    **fingerprints: str | None,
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
            "activation_values": sample_values(recipe.model.activation),
        }
        with new_folder(folder, MANIFEST, _BESIDE) as staging:
            tokenizer.save(staging)
            write_json(staging / MANIFEST, header | described)

    hosts.on_first(create)
    hosts.together(lambda: _require_same(folder, described))


def _require_same(folder: Path, described: dict[str, Any]) -> None:
    require(is_run(folder), f"{folder} is not shared by all hosts. Use gs:// or a shared disk for --out.")
    manifest = _manifest(folder)
    tuned = "task" in manifest
    require(
        tuned == ("task" in described),
        f"{folder} holds a {'fine-tuning' if tuned else 'pretraining'} run. Choose another --out.",
    )
    before, now = _flat(manifest), _flat(described)
    changes = [
        _change(name, before.get(name), value) for name, value in now.items() if before.get(name) != value
    ]
    keep = (
        f", with --init {folder} to keep its weights" if checkpoint.latest_step(folder) and not tuned else ""
    )
    require(not changes, f"{folder} was started with {'; '.join(changes)}. Use another --out{keep}.")


def _manifest(folder: Path) -> dict[str, Any]:
    manifest = read_manifest(folder / MANIFEST, FORMAT_VERSION)
    name = manifest["model"]["activation"]
    require(
        np.allclose(sample_values(name), manifest["activation_values"], 1e-3, 1e-3),
        f"{folder} was trained with another function than the one now registered as {name}.",
    )
    return manifest


def _flat(settings: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            flat |= _flat(value)
        else:
            flat[name] = list(value) if isinstance(value, tuple) else value  # As JSON gives it back.
    return flat


def _change(name: str, before: Any, now: Any) -> str:
    if name in _DATA:
        return _DATA[name]
    if name == "init":
        return "no --init" if before is None else "--init" if now is None else "another --init"
    return f"{name}={before}, not {now}"


def load_run(folder: Path) -> tuple[Network, Tokenizer, TaskConfig | None, int]:
    """The network at the best checkpoint or else the latest, its tokenizer and task, and its row length."""
    manifest = _manifest(folder)
    tokenizer = Tokenizer.load(folder)
    require(
        tokenizer.fingerprint == manifest["tokenizer"], f"the tokenizer in {folder} is not the run's own."
    )
    step, steps = checkpoint.latest_step(folder), manifest["optimizer"]["steps"]
    require(step, f"{folder} has no checkpoint yet.")
    unfinished = step < steps
    task = TaskConfig(**manifest["task"]) if "task" in manifest else None
    network = abstract_network(ModelConfig(**manifest["model"]), manifest["head_names"])
    like = Layout.of_this_host().abstract({"weights": weights_of(network)})
    try:
        step, _ = checkpoint.best_of(folder, step) or (step, None)
        weights = checkpoint.restore(folder, step, like)["weights"]
    except UsageError as error:
        raise UsageError(f"{error} Its training command goes on from the checkpoint before.") from error
    if unfinished:
        log.warning("%s is unfinished: these are its weights after step %d of %d.", folder, step, steps)
    in_phase2 = step > steps - (manifest.get("phase2_steps") or 0)
    seq_len = manifest["phase2_seq_len"] if in_phase2 else RowConfig(**manifest.get("rows", {})).seq_len
    return with_weights(network, weights), tokenizer, task, seq_len
