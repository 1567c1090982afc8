"""Texts that are longer than a model reads at once, and the way back from tokens to characters."""

import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bertjax.data.finetuning.examples import Characters

_STRIDE = 128
UNSPACED = (
    "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff\uff66-\uff9f"
)
"""For a character class: scripts in which a name or an answer can end without a space or a mark after it."""


class Window(NamedTuple):
    tokens: range
    own: range
    """Those of its tokens that have more context here than in any other window."""


def windows(count: int, room: int, stride: int | None) -> Iterator[Window]:
    """Over `count` tokens, `room` at a time. Each token is the `own` of exactly one."""
    stride = min(stride or min(_STRIDE, max(room // 2, 1)), room)
    margin = (room - stride) // 2
    starts = range(0, max(count - room, 0) + stride, stride)
    for start in starts:
        own = range(start + margin if start else 0, count if start == starts[-1] else start + stride + margin)
        yield Window(range(start, min(start + room, count)), own)


def tokens_within(offsets: np.ndarray, span: Characters) -> range:
    """The tokens, given by their [tokens, 2] character offsets, that overlap `span`."""
    return range(np.searchsorted(offsets[:, 1], span[0], "right"), np.searchsorted(offsets[:, 0], span[1]))


def with_marks(text: str, start: int, end: int) -> Characters:
    """With the rest of its last letter, which a tokenizer that strips or composes accents leaves out."""
    while end < len(text) and (unicodedata.category(text[end]) == "Mn" or _composes(text, end)):
        end += 1
    return int(start), int(end)


def _composes(text: str, place: int) -> bool:
    """Does that character join those before it, as the letters of a Hangul syllable do?"""
    before = unicodedata.normalize("NFC", text[max(place - 2, 0) : place])
    return len(unicodedata.normalize("NFC", before + text[place])) <= len(before)


def stripped(text: str, start: int, end: int) -> Characters:
    piece = text[start:end]
    return start + len(piece) - len(piece.lstrip()), start + len(piece.rstrip())
