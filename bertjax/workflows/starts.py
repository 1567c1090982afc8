"""The weights that a run starts from."""

import hashlib

import jax
import numpy as np

from bertjax.bert import Bert
from bertjax.messages import log
from bertjax.model.network import Network, random_weights
from bertjax.weights import Weights, weights_of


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
    new = random_weights(network, seed, [name for name in names if name not in known])
    if new:
        parts = {"bilstm" if name.startswith("bilstm") else ".".join(name.split(".")[:2]) for name in new}
        log.info("Not in the model, so starting from random weights: %s.", ", ".join(sorted(parts)))
    # Copies, since training reuses its weights' memory and the caller may still want theirs.
    return {
        name: new[name] if name in new else jax.device_put(known[name], may_alias=False) for name in names
    }
