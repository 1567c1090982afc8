"""Steps that the workflows share before they run a network."""

import os

from etils.epath import Path

from bertjax import cost, runs, runtime
from bertjax.config import ModelConfig, PrepareSettings
from bertjax.data.corpus import Corpus, is_corpus
from bertjax.data.rows import Rows
from bertjax.data.sources import Sources, as_list, find_sources
from bertjax.errors import UsageError, require
from bertjax.tokenizer import Tokenizer
from bertjax.training.sharding import Layout, all_devices, passes_needed
from bertjax.workflows.preparation import build_corpus

_CPU_PASS_BYTES = 2**30
"""On a CPU, a pass that is larger than this and than the model's state only costs memory."""


def open_corpus(
    data: Sources, folder: Path, model: object, tokenizer: Tokenizer | None, *, all_held_out: bool = False
) -> Corpus:
    """A corpus in the vocabulary of `model`, if there is one. Raw text is prepared inside `folder`."""
    names = as_list(data)
    if len(names) != 1 or not is_corpus(names[0]):
        defaults = PrepareSettings()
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


def choose_layout(model: ModelConfig, rows: Rows, batch_size: int, passes: int | None = None) -> Layout:
    """All devices, in as many passes as their memory needs."""
    mesh, memory = all_devices(), runtime.device_memory()
    state, row = cost.state_bytes(model), cost.row_bytes(model, rows.config.seq_len, rows.predicted)
    require(
        state + row / 2 < memory,
        f"this model needs about {(state + row) / 1e9:,.1f} GB on each device at seq_len "
        f"{rows.config.seq_len}, and there are {memory / 1e9:,.1f} GB. Choose a smaller shape or seq_len.",
    )
    rows_per_device = -(-batch_size // mesh.size)
    # Summing over passes holds a second set of gradients.
    room = int(0.8 * memory - 1.25 * state)
    if mesh.devices.flat[0].platform == "cpu":
        room = min(room, max(_CPU_PASS_BYTES, state))
    return Layout(mesh, min(passes or passes_needed(rows_per_device, room // row), rows_per_device))
