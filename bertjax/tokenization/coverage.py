"""How much of a text reaches the model, and how much the tokenizer loses."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bertjax.errors import require
from bertjax.tokenization.tokenizer import Tokenizer

MOST_LOST = 0.5
_SAMPLED_TEXTS, _SAMPLED_CHARACTERS = 1000, 2000
_DROPPED = "\x00-\x08\x0e-\x1f\x7f-\x84\x86-\x9f\ue000-\uf8ff\ufffd"
"""For a character class: what BERT's tokenizer drops without a trace, but for marks that only format."""
_ANY_DROPPED = re.compile(f"[{_DROPPED}]")
_RUN = re.compile(f"[!-~{_DROPPED}]+")


def visible_length(text: str) -> int:
    """Without spaces, tabs and line breaks."""
    return len(text) - int(
        np.count_nonzero(np.frombuffer(text.encode(errors="replace"), np.uint8) <= ord(" "))
    )


def garbled_length(text: str) -> int:
    """Of the words that hold a control character. What is left of such a word is not what was written."""
    if text.isprintable() and "\ufffd" not in text:  # Far quicker than the search.
        return 0
    runs = _RUN.findall(text) if _ANY_DROPPED.search(text) else ()
    return sum(len(run) for run in runs if _ANY_DROPPED.search(run))


def require_not_garbled(name: str, garbled: int, characters: int) -> None:
    require(
        garbled <= MOST_LOST * characters,
        f"{garbled / max(characters, 1):.0%} of {name} is words with control characters, which the tokenizer "
        "drops. If it is text, give its --encoding.",
    )


class Unknown(NamedTuple):
    """The shares of some text that become [UNK]. One [UNK] may stand for a whole phrase."""

    tokens: float
    characters: float

    def require_little(self, name: str) -> None:
        share, unit = max((self.tokens, "tokens"), (self.characters, "characters"))
        require(
            share < MOST_LOST,
            f"{share:.0%} of the {unit} in {name} are unknown ([UNK]): this vocabulary is not for this text.",
        )


def sample_of(texts: Sequence[str], count: int = _SAMPLED_TEXTS) -> list[str]:
    """The starts of that many, evenly spread."""
    return [text[:_SAMPLED_CHARACTERS] for text in texts[:: len(texts) // count + 1]]


def unknown_in(texts: Sequence[str], tokenizer: Tokenizer) -> Unknown:
    located = tokenizer.locate(texts)
    unknown = np.array([id_ == tokenizer.special_id("unk") for text in located for id_ in text.ids], bool)
    if not unknown.any():
        return Unknown(0, 0)
    lengths = np.concatenate([np.diff(text.offsets).ravel() for text in located])
    return Unknown(float(unknown.mean()), float(lengths[unknown].sum() / lengths.sum()))


def require_readable(name: str, texts: Sequence[str], tokenizer: Tokenizer) -> None:
    sample = sample_of(texts)
    require_not_garbled(name, sum(map(garbled_length, sample)), sum(map(len, sample)))
    unknown_in(sample, tokenizer).require_little(name)
