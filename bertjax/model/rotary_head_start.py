"""The part of a head start that looks at neighbours, for a model whose positions are rotary."""

from collections.abc import Sequence

import numpy as np

from bertjax.config.schema import ModelConfig
from bertjax.model.families.modernbert import frequencies
from bertjax.weights import Weights

_WAVES = 8
"""The fastest ones. Those after them hardly tell one neighbour from the next."""
_SCORE = 16
"""A head's attention score at its offset."""
_SHARE = 0.1
"""Of an embedding's variance, in the value that all tokens have in common."""


def turn_to_neighbours(weights: Weights, model: ModelConfig, offsets: Sequence[int]) -> None:
    """All tokens get the same first value. From it, each query is its key turned by its head's offset."""
    tokens, depth = weights["encoder.embeddings.tokens"], model.width // model.heads
    tokens[:, 0] = tokens[:, 1:].std() * np.sqrt(model.width * _SHARE / (1 - _SHARE))
    waves = frequencies(model.rotary_bases[0], depth)[:_WAVES]
    gain = np.sqrt(_SCORE * np.sqrt(depth) / len(waves) / (_SHARE * model.width))
    query, key = (weights[f"encoder.layers.0.attention.{part}.kernel"] for part in ("query", "key"))
    for head, offset in enumerate(offsets):
        firsts = head * depth + np.arange(len(waves))
        seconds = firsts + depth // 2
        for matrix, angles in (query, offset * waves), (key, np.zeros_like(waves)):
            matrix[:, [*firsts, *seconds]] = 0
            matrix[0, firsts], matrix[0, seconds] = gain * np.cos(angles), gain * np.sin(angles)
