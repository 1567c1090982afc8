"""Words as BERT finds them, where a token may hold spaces, punctuation or part of a character."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

_HAN = re.compile("[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff]")
PART_OF_A_CHARACTER = "\ufffd"
_WORD_MARKS = "▁", "Ġ"


class Joins(NamedTuple):
    """Two neighbours are in one word if the first joins to the right and the second to the left."""

    left: Bool[np.ndarray, " vocabulary"]
    right: Bool[np.ndarray, " vocabulary"]

    @classmethod
    def by_prefix(cls, tokens: Sequence[str], prefix: str) -> "Joins":
        return cls(np.array([token.startswith(prefix) for token in tokens]), np.ones(len(tokens), bool))

    @classmethod
    def by_spelling(cls, spellings: Sequence[str]) -> "Joins":
        """From each token's text, with its spaces."""
        left = [bool(text) and _joins(text[0]) for text in spellings]
        right = [not text.strip() or _joins(text[-1]) for text in spellings]
        return cls(np.array(left), np.array(right))


@lru_cache(2**16)
def _joins(character: str) -> bool:
    if character == PART_OF_A_CHARACTER:
        return True
    return unicodedata.category(character)[0] in "LMN" and not _HAN.match(character)


def without_spaces(
    text: str, tokens: Sequence[str], offsets: Sequence[tuple[int, int]]
) -> list[tuple[int, int]]:
    """A token of nothing but spaces covers no character. One that only marks a word stands at its start."""
    trimmed = []
    for token, (start, end) in zip(tokens, offsets, strict=True):
        piece = text[start:end]
        first = end - len(piece.lstrip())
        if token in _WORD_MARKS:
            trimmed.append((first, first))
        else:
            trimmed.append((first, start + len(piece.rstrip())) if piece.strip() else (start, start))
    return trimmed


def word_numbers(text: str, offsets: Sequence[tuple[int, int]]) -> list[int]:
    """A word ends at a space, and each punctuation mark, symbol and Chinese character is a word."""
    begins, last_start, last_end = [], -1, 0
    for start, end in offsets:
        inside = 0 < start < len(text) and _joins(text[start - 1]) and _joins(text[start])
        begins.append(start > last_start and start >= last_end and not inside)
        last_start, last_end = start, end
    return list(accumulate(begins, initial=-1))[1:]
