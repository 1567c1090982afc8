"""Initial weights that already hold what a new BERT spends its first thousands of steps on finding.

They are only values, so the model stays a plain BERT.
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int

from bertjax.config import HeadStart, ModelConfig
from bertjax.weights import Weights

_TOKEN_DEVIATION = 0.15
_MOST_WAVES = 16
_NEIGHBOUR_SCORE = 8
"""A head's attention score at its own neighbour. Far positions score about 0."""


def with_head_start(
    random: Weights,
    model: ModelConfig,
    parts: HeadStart,
    counts: Int[np.ndarray, " vocabulary"],
    word_vectors: Callable[[int], Float[np.ndarray, "vocabulary width"]],
) -> Weights:
    """`word_vectors` gives each token a vector of length 1 in that many dimensions."""
    weights = {name: np.array(each) for name, each in random.items()}
    waves = min(_MOST_WAVES, model.width // 8, model.width // model.heads // 2) * parts.neighbours
    # The first dimensions are left to the positions.
    tokens = weights["encoder.embeddings.tokens"][:, 2 * waves :]
    length = _TOKEN_DEVIATION * np.sqrt(tokens.shape[1])
    if parts.word_vectors:
        tokens[:] = length * word_vectors(tokens.shape[1])
    else:
        tokens *= _TOKEN_DEVIATION / tokens.std()
    if parts.frequencies:
        weights["heads.mlm.bias"][:] = np.log(counts / counts.sum())
    if waves:
        _look_at_neighbours(weights, model, _frequencies(waves, model.max_positions), length)
    # So that the embeddings reach the top of a deep model, and a wide one's first logits stay small.
    for name in weights:
        if name.startswith("encoder.layers.") and (".out." in name or ".down." in name):
            weights[name] *= min(1, 2 / model.layers)
    weights["heads.mlm.norm.scale"] *= min(1, 16 / np.sqrt(model.width))
    return weights


def _frequencies(waves: int, positions: int) -> np.ndarray:
    """About evenly spread. Exactly even ones would repeat, and confuse a neighbour with a far position."""
    tried = (np.arange(waves) + np.random.default_rng(0).random((500, waves))) * 0.75 * np.pi / waves
    likeness = (np.cos(each[:, None] * np.arange(2, positions)).mean(0) for each in tried)
    return tried[np.argmin([np.exp(16 * each).sum() for each in likeness])]


def _look_at_neighbours(weights: Weights, model: ModelConfig, frequencies: np.ndarray, token: float) -> None:
    """Positions become waves, and each query of the first layer turns them by its head's offset.

    `token` is the length of a token's embedding.
    """
    size, depth = 2 * len(frequencies), model.width // model.heads
    share = np.clip(64 / model.width, 0.25, 0.5)  # Of the input's variance.
    angles = np.arange(model.max_positions)[:, None] * frequencies
    amplitude = token * np.sqrt(share / (1 - share) / len(frequencies))
    weights["encoder.embeddings.positions"][:, :size] = amplitude * np.hstack(
        [np.cos(angles), np.sin(angles)]
    )

    gain = np.sqrt(_NEIGHBOUR_SCORE * np.sqrt(depth) / (share * model.width))
    query, key = (weights[f"encoder.layers.0.attention.{name}.kernel"] for name in ("query", "key"))
    for head in range(model.heads):
        offset = -(head + 1) if model.causal else (head // 2 + 1) * (1 if head % 2 else -1)
        cos, sin = np.diag(np.cos(offset * frequencies)), np.diag(np.sin(offset * frequencies))
        own, columns = np.eye(model.width, size), slice(head * depth, head * depth + size)
        query[:, columns], key[:, columns] = gain * own @ np.block([[cos, sin], [-sin, cos]]), gain * own
