"""A run's folder: everything needed to use it or resume it. docs/formats.md describes the files."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from typing import Any

from etils.epath import Path

from bertjax.config.recipes import FinetuneRecipe, Recipe
from bertjax.config.schema import ModelConfig, RowConfig, TaskConfig
from bertjax.config.validation import Settings
from bertjax.errors import UsageError, require
from bertjax.messages import log
from bertjax.model.activations import Activation, sample_values, with_values
from bertjax.model.embedder import Embedder
from bertjax.model.network import Network, abstract_network
from bertjax.storage import resuming
from bertjax.storage.migrations import upgrade_run
from bertjax.storage.resuming import Json
from bertjax.system import hosts
from bertjax.system.files import (
    is_local,
    locked,
    new_folder,
    read_manifest,
    require_unused,
    unless_left_empty,
    write_json,
)
from bertjax.tokenization.tokenizer import Tokenizer
from bertjax.training import checkpoint
from bertjax.training.sharding import Layout
from bertjax.weights import weights_of, with_weights

FORMAT_VERSION = 2
MANIFEST = "run.json"
CORPUS = "corpus"
"""Where a run that was given raw text keeps it, prepared."""
_LOCK = ".lock"
_BESIDE = CORPUS, _LOCK
"""What a folder may hold before it is a run."""
PRETRAINING, FINETUNING, OWN_MODEL = "pretraining", "fine-tuning", "`train`"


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


def read_run_manifest(folder: Path) -> Json:
    """In today's format."""
    manifest = read_manifest(folder / MANIFEST, FORMAT_VERSION)
    upgrade_run(manifest)
    return manifest


def resumed(folder: Path, kind: str, settings: type[Settings], stated: Json) -> Json | None:
    """For all hosts: the manifest of the run that is there, which must agree with what is stated."""
    manifest = hosts.on_first(lambda: read_run_manifest(folder) if is_run(folder) else None)
    if manifest:
        require(_kind(manifest) == kind, f"{folder} holds a {_kind(manifest)} run. Choose another --out.")
        hosts.together(lambda: _refuse(folder, kind, resuming.conflicts(manifest, settings, stated)))
    return manifest


def open_run(
    folder: Path,
    recipe: Recipe | FinetuneRecipe,
    network: Network,
    tokenizer: Tokenizer,
    start_len: int,
    settings: Settings,
    **fingerprints: Any,
) -> None:
    """Creates the run. Each host checks that it is its own, from the same data and initial weights."""
    described = (
        asdict(recipe) | {"activation_values": sample_values(network.encoder.activation)} | fingerprints
    )

    def create() -> None:
        if is_run(folder):
            return
        header = {
            "format_version": FORMAT_VERSION,
            "tokenizer": tokenizer.fingerprint,
            "head_names": list(network.heads),
            "start_len": start_len,
        }
        with new_folder(folder, MANIFEST, _BESIDE) as staging:
            tokenizer.save(staging)
            write_json(staging / MANIFEST, header | described | {"settings": resuming.to_keep(settings)})

    hosts.on_first(create)
    require_same(folder, described)


def open_own_run(folder: Path, described: Json, settings: Settings) -> None:
    """The same for a user's own model, which is known by its untrained losses and scores."""
    manifest = {"format_version": FORMAT_VERSION} | described | {"settings": resuming.to_keep(settings)}
    hosts.on_first(lambda: None if is_run(folder) else write_json(folder / MANIFEST, manifest))
    require_same(folder, described)


def require_same(folder: Path, described: Json) -> None:
    """On all hosts."""

    def check() -> None:
        require(is_run(folder), f"{folder} is not shared by all hosts. Use gs:// or a shared disk for --out.")
        manifest = read_run_manifest(folder)
        _refuse(folder, _kind(manifest), resuming.changes(manifest, described))

    hosts.together(check)


def _kind(manifest: Json) -> str:
    return OWN_MODEL if "own_model" in manifest else FINETUNING if "task" in manifest else PRETRAINING


def _refuse(folder: Path, kind: str, changes: list[str]) -> None:
    if changes:
        reusable = kind == PRETRAINING and checkpoint.latest_step(folder)
        keep = f", with --init {folder} to keep its weights" if reusable else ""
        raise UsageError(f"{folder} was started with {'; '.join(changes)}. Use another --out{keep}.")


def activation_of(folder: Path, manifest: Json) -> Activation:
    name = manifest["model"]["activation"]
    if function := with_values(name, manifest["activation_values"]):
        return function
    raise UsageError(f"{folder} was trained with another function than the one now registered as {name}.")


def tokenizer_of(folder: Path, manifest: Json) -> Tokenizer:
    tokenizer = Tokenizer.load(folder)
    require(
        tokenizer.fingerprint == manifest["tokenizer"], f"the tokenizer in {folder} is not the run's own."
    )
    return replace(tokenizer, split_specials=True) if manifest.get("split_specials") else tokenizer


def load_run(folder: Path) -> dict[str, Any]:
    """The fields of a `Bert`, at the best checkpoint or else the latest."""
    manifest = read_run_manifest(folder)
    require("model" in manifest, f"{folder} holds your own model. The same `train` call returns it.")
    tokenizer, activation = tokenizer_of(folder, manifest), activation_of(folder, manifest)
    step, steps = checkpoint.latest_step(folder), manifest["optimizer"]["steps"]
    require(step, f"{folder} has no checkpoint: it has not saved one yet, or its study kept a better run.")
    unfinished = step < steps
    task = TaskConfig(**manifest["task"]) if "task" in manifest else None
    network = abstract_network(
        ModelConfig(**manifest["model"]), manifest["head_names"], activation=activation
    )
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
    return {
        "network": with_weights(network, weights),
        "tokenizer": tokenizer,
        "task": task,
        "seq_len": seq_len,
        "trained_len": max(manifest["start_len"], *lengths),
        "embedder": Embedder.of(manifest["embedder"], weights) if "embedder" in manifest else None,
    }
