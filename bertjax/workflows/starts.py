"""The weights that a run starts from."""

import hashlib
from dataclasses import replace

import jax
import numpy as np

from bertjax.bert import Bert
from bertjax.messages import log
from bertjax.model.families.catalog import family_of
from bertjax.model.network import Network, abstract_network, random_weights
from bertjax.model.transplant import with_layers
from bertjax.weights import Weights, weights_of, with_weights


def weights_fingerprint(bert: Bert) -> str:
    digest = hashlib.sha256()
    for _, array in sorted(weights_of(bert.network).items()):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]


def at_depth(bert: Bert, layers: int | None) -> Bert:
    """The model with that many layers, if it is told any."""
    if layers is None or layers == bert.config.layers:
        return bert
    config = replace(bert.config, layers=layers)
    network = abstract_network(config, bert.network.heads, activation=bert.network.encoder.activation)
    _, period = family_of(config).repeats(config)
    finished = bool(bert.task or bert.embedder)  # Then its answers depend on its top layer.
    known = with_layers(weights_of(bert.network), bert.config.layers, layers, period, spread=finished)
    return replace(bert, network=with_weights(network, initial_weights(network, 0, known)))


def initial_weights(network: Network, seed: int, known: Weights) -> Weights:
    """Those that are `known` from another model, and random ones for the rest."""
    if not known:
        return random_weights(network, seed)
    names = list(weights_of(network))
    new = random_weights(network, seed, [name for name in names if name not in known])
    if new:
        parts = {"bilstm" if name.startswith("bilstm") else ".".join(name.split(".")[:2]) for name in new}
        log.info("Not in the model, so starting from random weights: %s.", ", ".join(sorted(parts)))
    # Copies, since training reuses its weights' memory and the caller may still want theirs.
    return {
        name: new[name] if name in new else jax.device_put(known[name], may_alias=False) for name in names
    }
