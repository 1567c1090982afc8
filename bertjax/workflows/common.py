"""Steps that the workflows share before they run a network."""

import hashlib
import os

import jax
import numpy as np
from etils.epath import Path

from bertjax import cost, runs, runtime
from bertjax.bert import Bert
from bertjax.config import ModelConfig
from bertjax.data.corpus import Corpus, is_corpus
from bertjax.data.sources import Sources, as_list, find_sources
from bertjax.errors import UsageError, require
from bertjax.messages import log
from bertjax.model.heads import Network, random_weights
from bertjax.settings import PrepareSettings
from bertjax.tokenizer import Tokenizer
from bertjax.training.sharding import Layout, all_devices, passes_needed
from bertjax.weights import Weights, weights_of
from bertjax.workflows.preparation import build_corpus

_CPU_PASS_BYTES = 2**30
"""On a CPU, a pass that is larger than this and than the model's state only costs memory."""


def open_corpus(
    data: Sources,
    folder: Path,
    model: object,
    tokenizer: Tokenizer | None,
    *,
    encoding: str = PrepareSettings.encoding,
    all_held_out: bool = False,
) -> Corpus:
    """A corpus in the vocabulary of `model`, if there is one. Raw text is prepared inside `folder`."""
    names = as_list(data)
    if len(names) != 1 or not is_corpus(names[0]):
        defaults = PrepareSettings(encoding=encoding)
        sources = find_sources(names, defaults.encoding, exclude=[folder])
        train, held = ([], sources) if all_held_out else (sources, [])
        return build_corpus(train, held, folder / runs.CORPUS, tokenizer, defaults)
    corpus = Corpus(names[0])
    if tokenizer and tokenizer != corpus.tokenizer:
        name = os.fspath(model) if isinstance(model, str | os.PathLike) else "MODEL"
        raise UsageError(
            f"{corpus.path} was tokenized with another vocabulary ({len(corpus.tokenizer):,} tokens) than "
            f"the model's ({len(tokenizer):,}). Prepare it again with --tokenizer {name}."
        )
    return corpus


def choose_layout(
    model: ModelConfig, rows: int, length: int, predicted: int, passes: int | None = None
) -> Layout:
    """All devices, in as many passes as their memory needs. `predicted` counts a row's vocabulary logits."""
    mesh, memory = all_devices(), runtime.device_memory()
    state, row = cost.state_bytes(model), cost.row_bytes(model, length, predicted)
    require(
        state + row / 2 < memory,
        f"this model needs about {(state + row) / 1e9:,.1f} GB on each device for rows of {length} "
        f"tokens, and there are {memory / 1e9:,.1f} GB. Choose a smaller shape or length.",
    )
    rows_per_device = -(-rows // mesh.size)
    # Summing over passes holds a second set of gradients.
    room = int(0.8 * memory - 1.25 * state)
    if mesh.devices.flat[0].platform == "cpu":
        room = min(room, max(_CPU_PASS_BYTES, state))
    return Layout(mesh, min(passes or passes_needed(rows_per_device, room // row), rows_per_device))


def weights_fingerprint(bert: Bert) -> str:
    digest = hashlib.sha256()
    for _, array in sorted(weights_of(bert.network).items()):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]


def initial_weights(network: Network, seed: int, known: Weights) -> Weights:
    """Those that are `known` from another model, and random ones for the rest."""
    if not known:
        return random_weights(network, seed)
    names = list(weights_of(network))
    new = random_weights(network, seed, [each for each in names if each not in known])
    if new:
        parts = {"bilstm" if each.startswith("bilstm") else ".".join(each.split(".")[:2]) for each in new}
        log.info("Not in the model, so starting from random weights: %s.", ", ".join(sorted(parts)))
    # Copies, since training reuses its weights' memory and the caller may still want theirs.
    return {
        name: new[name] if name in new else jax.device_put(known[name], may_alias=False) for name in names
    }


def announce(bert: Bert, layout: Layout) -> None:
    passes = f", {layout.passes} passes a step" * (layout.passes > 1)
    log.info("Devices: %s, %s%s.", runtime.describe_devices(), np.dtype(bert.network.encoder.dtype), passes)
    log.info("Model: %s.", bert)
