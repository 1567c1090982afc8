"""Initial weights that already hold what a new BERT spends its first thousands of steps on finding.

They are only values, so the model stays a plain BERT.
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int

from bertjax.config.schema import HeadStart, ModelConfig
from bertjax.model.rotary_head_start import turn_to_neighbours
from bertjax.weights import Weights

_TOKEN_DEVIATION = 0.04
"""About that of a trained BERT, so that the usual rates suit its fine-tuning."""
_MOST_WAVES = 16
_NEIGHBOUR_SCORE, _NEIGHBOUR_SCORE_BESIDE_MATCHES, _SAME_TOKEN_SCORE, _OTHER_TEXT_SCORE = 8, 13, 10, 2
"""A head's attention scores. Those of other tokens are about 0."""
_TOKENS, _POSITIONS, _TYPES = (f"encoder.embeddings.{table}" for table in ("tokens", "positions", "types"))
_QUERY, _KEY, _VALUE, _OUT = (
    f"encoder.layers.0.attention.{part}.kernel" for part in ("query", "key", "value", "out")
)


def with_head_start(
    random: Weights,
    model: ModelConfig,
    parts: HeadStart,
    counts: Int[np.ndarray, " vocabulary"],
    word_vectors: Callable[[int], Float[np.ndarray, "vocabulary width"]],
    mask_id: int,
) -> Weights:
    """`word_vectors` gives each token a vector of length 1 in that many dimensions."""
    weights = {name: np.array(weight) for name, weight in random.items()}
    rotary = _POSITIONS not in weights
    for name in weights.keys() & {_TOKENS, _POSITIONS, _TYPES}:
        weights[name] /= 4
    waves = min(_MOST_WAVES, model.width // 8, model.width // model.heads // 2) * parts.neighbours
    # The first dimensions are left to the positions.
    tokens = weights[_TOKENS][:, 0 if rotary else 2 * waves :]
    length = _TOKEN_DEVIATION * np.sqrt(tokens.shape[1])
    if parts.word_vectors:
        tokens[:] = length * word_vectors(tokens.shape[1])
    else:
        tokens *= _TOKEN_DEVIATION / tokens.std()
    if parts.frequencies and "heads.mlm.bias" in weights:
        weights["heads.mlm.bias"][:] = np.log(counts / counts.sum())
    if waves and rotary:
        turn_to_neighbours(weights, model, _offsets(model))
    elif waves:
        _look_at_neighbours(weights, model, _frequencies(waves, model.max_positions), length)
    if model.pooler and not rotary:
        _look_for_the_same_token(weights, model, 2 * waves, mask_id)
    # So that the embeddings reach the top of a deep model.
    for name in weights:
        if name.startswith("encoder.layers.") and (".out." in name or ".down." in name):
            weights[name] *= min(1, 2 / model.layers)
    # And so that their neighbours do. A shallow model does better to find its own way for them.
    if waves and model.layers > 4:
        for name in _VALUE, _OUT:
            weights[name] /= weights[name].std() * np.sqrt(model.width)
    # Small embeddings need a large gain to give confident logits, though less so in a wide model.
    if "heads.mlm.norm.scale" in weights:
        weights["heads.mlm.norm.scale"] *= min(3.75, 60 / np.sqrt(model.width))
    return weights


def _offsets(model: ModelConfig) -> list[int]:
    """From a token to the neighbour that each head looks at."""
    if model.causal:
        return [-(head + 1) for head in range(model.heads)]
    return [(head // 2 + 1) * (1 if head % 2 else -1) for head in range(model.heads)]


def _frequencies(waves: int, positions: int) -> np.ndarray:
    """About evenly spread. Exactly even ones would repeat, and confuse a neighbour with a far position."""
    jitter = np.random.default_rng(0).random((500, waves))
    tried: np.ndarray = (np.arange(waves) + jitter) * 0.75 * np.pi / waves
    likeness = (np.cos(frequencies[:, None] * np.arange(2, positions)).mean(0) for frequencies in tried)
    return tried[np.argmin([np.exp(16 * similarity).sum() for similarity in likeness])]


def _look_at_neighbours(weights: Weights, model: ModelConfig, frequencies: np.ndarray, token: float) -> None:
    """Positions become waves, and each query of the first layer turns them by its head's offset.

    `token` is the length of a token's embedding.
    """
    size, depth = 2 * len(frequencies), model.width // model.heads
    share = np.clip(64 / model.width, 0.25, 0.5)  # Of the input's variance.
    angles = np.arange(model.max_positions)[:, None] * frequencies
    amplitude = token * np.sqrt(share / (1 - share) / len(frequencies))
    weights[_POSITIONS][:, :size] = amplitude * np.hstack([np.cos(angles), np.sin(angles)])

    gain = np.sqrt(_NEIGHBOUR_SCORE * np.sqrt(depth) / (share * model.width))
    query, key = weights[_QUERY], weights[_KEY]
    for head, offset in enumerate(_offsets(model)):
        cos, sin = np.diag(np.cos(offset * frequencies)), np.diag(np.sin(offset * frequencies))
        own, columns = np.eye(model.width, size), slice(head * depth, head * depth + size)
        query[:, columns], key[:, columns] = gain * own @ np.block([[cos, sin], [-sin, cos]]), gain * own


def _look_for_the_same_token(weights: Weights, model: ModelConfig, taken: int, mask_id: int) -> None:
    """A head's other dimensions find a token's twin in the pair's other text, and report if there is one.

    The positions have `taken` that many, of the input and of each head. The input's last dimension says in
    which text a token is, and the one before it gets the text of those that the head has looked at.
    """
    depth, rng = model.width // model.heads, np.random.default_rng(0)
    own_text, seen_text, free = model.width - 1, model.width - 2, depth - taken - 1
    read = seen_text - taken
    if free < 2:
        return
    tokens, positions, types = weights[_TOKENS], weights[_POSITIONS], weights[_TYPES]
    tokens[:, seen_text:] = positions[:, seen_text:] = types[:] = 0
    tokens[mask_id] = 0  # Or masks would look at each other, and not at their neighbours.
    token_variance, position_variance = np.mean(tokens**2), np.mean(positions**2)
    mark = 2  # After the norm.
    types[:2, own_text] = np.array([-mark, mark]) * np.sqrt(token_variance + position_variance)

    share = token_variance / (token_variance + position_variance)
    gain = np.sqrt(_SAME_TOKEN_SCORE * np.sqrt(depth) / (share * model.width * free / read))
    # Matching slows a head's other learning. So the nearest ones are spared, unless there are no others.
    for head in range(max(model.heads // 2, 2) if model.heads > 2 else 0, model.heads):
        first, last = head * depth, (head + 1) * depth - 1
        projection = np.linalg.qr(rng.standard_normal((max(read, free), free)))[0][:read]
        for matrix, sign in (weights[_QUERY], 1), (weights[_KEY], -1):
            matrix[:taken, first : first + taken] *= np.sqrt(
                _NEIGHBOUR_SCORE_BESIDE_MATCHES / _NEIGHBOUR_SCORE
            )
            matrix[:, first + taken : last + 1] = 0
            matrix[taken:seen_text, first + taken : last] = gain * projection
            matrix[own_text, last] = sign * np.sqrt(_OTHER_TEXT_SCORE * np.sqrt(depth)) / mark
        weights[_VALUE][:, last] = np.arange(model.width) == own_text
        weights[_OUT][last] = 0.7 * (np.arange(model.width) == seen_text)
