"""A run's folder: everything needed to use it or resume it. docs/formats.md describes the files."""

from dataclasses import asdict
from typing import Any

import numpy as np
from etils.epath import Path

from bertjax.config import ModelConfig, RowConfig, TaskConfig
from bertjax.errors import require
from bertjax.files import new_folder, read_manifest, require_unused, write_json
from bertjax.messages import log
from bertjax.model.activations import sample_values
from bertjax.model.heads import Network, abstract_network
from bertjax.presets import FinetuneRecipe, Recipe
from bertjax.tokenizer import Tokenizer
from bertjax.training import checkpoint
from bertjax.training.sharding import Layout, all_devices
from bertjax.weights import weights_of, with_weights

FORMAT_VERSION = 1
MANIFEST = "run.json"
CORPUS = "corpus"
"""Where a run that was given raw text keeps it, prepared."""
_DATA = {
    "corpus": "another corpus",
    "train": "other --train data",
    "dev": "other dev data",
    "start": "another MODEL",
}


def is_run(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


def require_usable(folder: Path) -> None:
    if not is_run(folder):
        require_unused(folder, [CORPUS])


def open_run(
    folder: Path,
    recipe: Recipe | FinetuneRecipe,
    heads: tuple[str, ...],
    tokenizer: Tokenizer,
    **fingerprints: str | None,
) -> None:
    """Creates the run, or checks that it is the one in `folder`, from the same data and initial weights."""
    described = asdict(recipe) | fingerprints
    if not is_run(folder):
        activation = sample_values(recipe.model.activation)
        with new_folder(folder, MANIFEST, [CORPUS]) as staging:
            tokenizer.save(staging)
            header = {
                "format_version": FORMAT_VERSION,
                "tokenizer": tokenizer.fingerprint,
                "head_names": heads,
                "activation_values": activation,
            }
            write_json(staging / MANIFEST, header | described)
        return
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
    step, _ = checkpoint.best_of(folder) or (step, None)
    if unfinished:
        log.warning("%s is unfinished: these are its weights after step %d of %d.", folder, step, steps)
    network = abstract_network(ModelConfig(**manifest["model"]), manifest["head_names"])
    weights = checkpoint.restore(
        folder, step, "weights", weights_of(network), Layout(all_devices()).replicated
    )
    return with_weights(network, weights), tokenizer, task, RowConfig(**manifest.get("rows", {})).seq_len
