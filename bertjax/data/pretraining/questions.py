"""Questions made from plain text, in any language: a few of the words around a phrase, which is the answer.

They are noisy in the ways that real ones are. Words are left out, reordered, replaced by like ones or taken
from elsewhere, and one may hint at the kind of answer, as "year" does in "what year".
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from bertjax.data.corpus.statistics import Statistics

SHORTEST, _LONGEST = 6, 16
"""Tokens in a question."""
_LONGEST_ANSWER = 8
_COMMON_TOKENS = 100
"""These stand between phrases."""
_JOINED, _SKIPS, _FROM_PASSAGE, _REWORDED, _HINTED, _UNANSWERED = 0.2, 0.2, 0.25, 0.12, 0.7, 0.1
"""Chances: that two phrases are one, that a question skips some tokens, that its noise is from the passage,
that a token becomes a like one, that there is a hint, and that the passage has no answer."""
Draw = Callable[[str], np.ndarray]
"""For each purpose, a number in [0, 1) at each of the text's places."""
Text = Int[np.ndarray, "rows length"]


class Questions(NamedTuple):
    """One for each row. It takes the place of the text's first tokens, and the rest is its passage."""

    tokens: Text
    sizes: Int[np.ndarray, " rows"]
    first: Int[np.ndarray, " rows"]
    last: Int[np.ndarray, " rows"]
    """The answer's places in the text."""
    answered: Bool[np.ndarray, " rows"]


class Asker:
    def __init__(self, statistics: Statistics, continues_a_word: Bool[np.ndarray, " vocabulary"]) -> None:
        self._statistics, counts = statistics, statistics.tokens
        commonest = np.argsort(-counts, kind="stable")[: min(_COMMON_TOKENS, (counts > 1).sum() // 4)]
        self._common = np.isin(np.arange(len(counts)), commonest) & ~continues_a_word

    def ask(self, text: Text, ends: Int[np.ndarray, " rows"], draw: Draw) -> Questions:
        """Each row's text stops at its one of `ends`."""
        size, unanswered, hinted, hint_slot = draw("question")[:, :4].T
        sizes = np.minimum(SHORTEST + size * (_LONGEST - SHORTEST + 1), ends // 3).astype(int)
        places = np.arange(text.shape[1])
        in_passage = (sizes[:, None] <= places) & (places < ends[:, None])
        first, last = self._answers(text, in_passage, draw)
        answered = unanswered >= _UNANSWERED

        answer = _at(text, np.minimum(first[:, None] + np.arange(_LONGEST_ANSWER), last[:, None]))
        sentences = np.roll(text == self._statistics.full_stop, 1, axis=1).cumsum(1)
        in_sentence = in_passage & (sentences == _at(sentences, first[:, None]))
        sources = _around(first, last, sizes, in_sentence, draw)
        near = self._reworded(_at(text, sources), draw)
        kept = _at(in_sentence, sources) & (draw("kept") < 0.5 + draw("share kept")[:, :1] / 2)
        anywhere = _at(text, (draw("noise") * ends[:, None]).astype(int))
        tokens = np.where(draw("noise's source") < _FROM_PASSAGE, anywhere, text)
        tokens = np.where(kept & answered[:, None], near, tokens)
        tokens = np.where((tokens[..., None] == answer[:, None]).any(-1), text, tokens)

        hints = self._like(answer[:, :1], draw("hint")[:, :1])
        is_hint = (hinted[:, None] < _HINTED) & (places == (2 * hint_slot[:, None]).astype(int))
        return Questions(np.where(is_hint, hints, tokens), sizes, first, last, answered)

    def _answers(self, text: Text, in_passage: np.ndarray, draw: Draw) -> tuple[np.ndarray, np.ndarray]:
        """Each is a run of uncommon tokens. Those whose last can end a sentence are mostly noun phrases."""
        in_phrase = ~self._common[text]
        between = np.roll(in_phrase, 1, axis=1) & np.roll(in_phrase, -1, axis=1)
        in_phrase |= between & (text != self._statistics.full_stop) & (draw("joined") < _JOINED)
        in_phrase &= in_passage
        places = np.arange(text.shape[1])
        lengths = places - np.maximum.accumulate(np.where(in_phrase, 0, places), axis=1)
        is_last = in_phrase & ~np.roll(in_phrase, -1, axis=1) & (lengths <= _LONGEST_ANSWER)
        closes = np.minimum(self._statistics.before_full_stop[text] / 0.1, 1) ** 2
        # A passage without a phrase has any one of its tokens as the answer.
        chances = (is_last * np.sqrt(lengths) * closes + 1e-9 * in_passage).cumsum(1)
        last = (chances <= draw("answer")[:, :1] * chances[:, -1:]).sum(1)
        return last + 1 - np.clip(_at(lengths, last[:, None])[:, 0], 1, _LONGEST_ANSWER), last

    def _reworded(self, tokens: Text, draw: Draw) -> Text:
        chosen = ~self._common[tokens] & (draw("reworded") < _REWORDED)
        return np.where(chosen, self._like(tokens, draw("new word")), tokens)

    def _like(self, tokens: Text, choices: np.ndarray) -> Text:
        like = self._statistics.like_tokens
        return like[tokens, (choices**2 * like.shape[1]).astype(int)]


def _around(
    first: np.ndarray, last: np.ndarray, sizes: np.ndarray, in_sentence: np.ndarray, draw: Draw
) -> Text:
    """The place of each of a question's tokens: some before the answer and the rest after, or the reverse."""
    slots = np.arange(in_sentence.shape[1])
    share, reverse = draw("sides")[:, :2].T
    room_before, room_after = (
        (in_sentence & (slots < first[:, None])),
        (in_sentence & (slots > last[:, None])),
    )
    wanted = np.maximum(((5 * share - 1) / 3 * sizes).astype(int), sizes - room_after.sum(1))
    before = np.clip(wanted, 0, np.minimum(sizes, room_before.sum(1)))[:, None]
    slots = (slots + np.where(reverse[:, None] < 0.5, before, 0)) % sizes[:, None]

    def distances(side: str) -> np.ndarray:
        skipped = np.maximum(1 - draw(side) / _SKIPS, 0) * 6
        return (1 + skipped.astype(int)).cumsum(1)

    earlier = first[:, None] - _at(distances("before"), before - 1 - slots)
    return np.where(slots < before, earlier, last[:, None] + _at(distances("after"), slots - before))


def _at(array: np.ndarray, places: np.ndarray) -> np.ndarray:
    return np.take_along_axis(array, np.clip(places, 0, array.shape[1] - 1), 1)
