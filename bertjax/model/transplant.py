"""A trained model's weights, moved to another number of layers or another vocabulary."""

import re
from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from bertjax.tokenization.tokenizer import Tokenizer
from bertjax.tokenization.words import PART_OF_A_CHARACTER
from bertjax.weights import Weights

_IN_LAYER = re.compile(r"encoder\.layers\.(\d+)\.(.+)")
_ANCHOR = "0"
"""Text to put before a token, so that it may continue a word. Few tokenizers join a digit to a letter."""


def with_layers(weights: Weights, old: int, new: int, period: int = 1, spread: bool = False) -> Weights:
    """Fewer are the lowest ones (Sajjad et al. 2020), or are `spread` from the first to the last.

    For more, each is followed by its copies. If kinds of layer repeat with a `period`, each keeps its kind.
    """
    lowest = new <= old and not spread
    sources = range(new) if lowest else [_source(layer, old, new, period) for layer in range(new)]
    moved: Weights = {}
    for name, weight in weights.items():
        if found := _IN_LAYER.fullmatch(name):
            layers = [layer for layer, source in enumerate(sources) if source == int(found[1])]
            moved |= {f"encoder.layers.{layer}.{found[2]}": weight for layer in layers}
        else:
            moved[name] = weight
    return moved


def _source(layer: int, old: int, new: int, period: int) -> int:
    its_round, kind = divmod(layer, period)
    old_layers, new_layers = range(kind, old, period), range(kind, new, period)
    if new < old:
        return old_layers[int(0.5 + its_round * (len(old_layers) - 1) / max(len(new_layers) - 1, 1))]
    return old_layers[its_round * len(old_layers) // len(new_layers)] if old_layers else old - 1


def with_vocabulary(
    weights: Weights,
    table: str,
    old: Tokenizer,
    new: Tokenizer,
    word_vectors: Callable[[int], Float[np.ndarray, "vocabulary width"]],
) -> Weights:
    """Each token is the mean of its old pieces. One that had none gets its `word_vectors` from the corpus."""
    pieces, vectors = old_pieces(old, new), np.asarray(weights[table])
    centre = vectors[: len(old)].mean(0)
    moved = np.stack([vectors[ids].mean(0) if ids else centre for ids in pieces])
    if unknown := [token for token, ids in enumerate(pieces) if not ids]:
        spread = np.linalg.norm(vectors[: len(old)] - centre, axis=1).mean()
        moved[unknown] += spread * word_vectors(len(centre))[unknown]
    result = weights | {table: moved}
    if "heads.mlm.bias" in weights:
        bias = np.asarray(weights["heads.mlm.bias"])
        result["heads.mlm.bias"] = np.array([bias[ids or slice(len(old))].mean() for ids in pieces])
    return result


def old_pieces(old: Tokenizer, new: Tokenizer) -> list[list[int]]:
    """For each new token, the ids with which the old tokenizer spells it, as far as it can."""
    spellings = _spellings(new)
    old_spellings = _spellings(old)
    located = old.locate([_ANCHOR + spelling for spelling in spellings])
    pieces = []
    for text, spelling, (ids, offsets, _) in zip(new.vocabulary, spellings, located, strict=True):
        if text in old.ids and old_spellings[old.ids[text]] == spelling:
            pieces.append([old.ids[text]])
        elif PART_OF_A_CHARACTER in spelling:
            pieces.append([])
        else:
            spelt = [token for token, end in zip(ids, offsets[:, 1], strict=True) if end > len(_ANCHOR)]
            pieces.append([token for token in spelt if token != old.special_id("unk")])
    for old_special, new_special in zip(old.specials, new.specials, strict=True):
        if new_special:  # A tokenizer of bytes may have no unknown token.
            pieces[new.ids[new_special]] = [old.ids[old_special]] if old_special else []
    return pieces


def _spellings(tokenizer: Tokenizer) -> list[str]:
    """What each token adds to a text: " the" starts a word, and "ing" goes on with one."""
    before = next(token for token, text in enumerate(tokenizer.vocabulary) if text.isalnum())
    skipped = len(tokenizer.decode([before]))
    return [tokenizer.decode([before, token])[skipped:] for token in range(len(tokenizer))]
