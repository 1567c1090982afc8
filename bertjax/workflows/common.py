"""Steps that the workflows share before they run a network."""

import hashlib
import os

import jax
import numpy as np
from etils.epath import Path

from bertjax import cost, hosts, runs
from bertjax.bert import Bert
from bertjax.data.corpus import Corpus, is_corpus
from bertjax.data.sources import Sources, as_list, is_name
from bertjax.errors import UsageError, require
from bertjax.messages import log
from bertjax.model.heads import Network, random_weights
from bertjax.settings import PrepareSettings
from bertjax.tokenizer import Tokenizer
from bertjax.weights import Weights, weights_of
from bertjax.workflows.preparation import build_corpus


def open_corpus(
    data: Sources,
    folder: Path,
    model: object,
    tokenizer: Tokenizer | None,
    *,
    settings: PrepareSettings | None = None,
    all_held_out: bool = False,
    shared: bool = False,
) -> Corpus:
    """A corpus in the vocabulary of `model`, if there is one. Anything else is prepared in `folder`.

    With `shared`, all hosts call it, and the first prepares for all.
    """
    names = as_list(data)

    def prepare_if_raw() -> str | None:
        if len(names) == 1 and is_name(names[0]) and is_corpus(names[0]):
            return None
        prepared = any(is_name(each) and is_corpus(each) for each in names)
        require(not (all_held_out and prepared), "a corpus is scored alone. Join several with prepare.")
        train, held = ([], names) if all_held_out else (names, [])
        chosen = settings or PrepareSettings()
        return os.fspath(build_corpus(train, held, folder / runs.CORPUS, tokenizer, chosen, folder))

    if shared:
        prepared = hosts.on_first(prepare_if_raw)
        corpus = hosts.together(lambda: Corpus(prepared or names[0]))
    else:
        corpus = Corpus(prepare_if_raw() or names[0])
    if tokenizer and tokenizer != corpus.tokenizer:
        name = os.fspath(model) if isinstance(model, str | os.PathLike) else "MODEL"
        raise UsageError(
            f"{corpus.path} was tokenized with another vocabulary ({len(corpus.tokenizer):,} tokens) than "
            f"the model's ({len(tokenizer):,}). Prepare it again with --tokenizer {name}."
        )
    return corpus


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


def announce(bert: Bert, way: cost.Execution) -> None:
    processes = f" in {jax.process_count()} processes" * (jax.process_count() > 1)
    log.info("Devices: %s%s, %s.", way.hardware, processes, way)
    if way.hardware.platform != "cpu" and way.bfloat16 and bert.config.attention_dropout:
        log.info("Attention is not fused, since no fused kernel has dropout. To fuse it, turn that off.")
    log.info("Model: %s.", bert)
