"""Which runs of a corpus fill a row: single texts, or the paper's next-sentence pairs.

Documents lie end to end on a line, each taking the room that it would take in a row. A row starts at a
point of that line and reads onward until it is full, so evenly spread points see all documents equally.
"""

import math
from bisect import bisect_left, bisect_right
from typing import NamedTuple

import numpy as np

from bertjax.data.corpus.prepared import Split
from bertjax.tokenization.framing import Frame

DRAWS = 6
"""Random numbers that one sequence may use."""
SHORT_SHARE = 0.1
MIN_ROOM = 8
"""No sequence is started in fewer free positions."""
DOMINANT_SHARE = 0.8
"""A document that is more of the corpus than this gives its own negatives. The rest would be overused."""


class Spans(NamedTuple):
    """One sequence, as offsets into the corpus's tokens. A single text has an empty B."""

    a_start: int
    a_length: int
    b_start: int = 0
    b_length: int = 0
    is_random: bool = False


class Planner:
    def __init__(self, split: Split, length: int, frame: Frame, *, pairs: bool) -> None:
        self.length = length
        self.pairs = pairs
        self.specials = frame.size(pairs)
        room = split.lengths() + self.specials
        typical = max(float(room.mean()), MIN_ROOM)
        self.max_sequences = min(math.ceil(1.5 * length / typical) + 3, max(length // 4, 1))
        # A row ends at `max_sequences`, so a very short document uses up a whole share of it.
        line = np.append(0, np.maximum(room, length // self.max_sequences).cumsum())
        self.extent = int(line[-1])
        self.dominated = bool(np.diff(line).max() > DOMINANT_SHARE * self.extent)
        # Memory views give Python ints, which bisect and arithmetic handle far faster than NumPy's.
        self._line = line.data
        self._sentences = split.sentences.astype(np.int64, copy=False).data.cast("B").cast("q")
        self._documents = split.documents.astype(np.int64, copy=False).data.cast("B").cast("q")

    def row(self, point: int, draws: list[list[float]]) -> list[Spans]:
        """The sequences of the row that starts at `point`. `draws` is `max_sequences` x `DRAWS`."""
        document, sentence, cursor = self._locate(point)
        if self._sentences[sentence + 1] - self._sentences[sentence] <= self.length - self.specials:
            cursor = self._sentences[sentence]
        first_document, room, sequences = document, self.length, []
        for draw in draws:
            end = self._sentences[self._documents[2 * document + 1]]
            if self.pairs:
                spans, cursor = self._pair(document, cursor, end, room - self.specials, point, draw)
            else:
                spans = Spans(cursor, min(end - cursor, room - self.specials))
                cursor += spans.a_length
            sequences.append(spans)
            room -= spans.a_length + spans.b_length + self.specials
            if room < MIN_ROOM:
                break
            if cursor == end:
                document = (document + 1) % (len(self._line) - 1)
                if document == first_document:
                    break
                cursor = self._sentences[self._documents[2 * document]]
        return sequences

    def _locate(self, point: int) -> tuple[int, int, int]:
        """The document, sentence and token at a point of the line."""
        line, sentences = self._line, self._sentences
        document = bisect_right(line, point) - 1
        first, last = self._documents[2 * document], self._documents[2 * document + 1]
        tokens, room = sentences[last] - sentences[first], line[document + 1] - line[document]
        token = sentences[first] + (point - line[document]) * tokens // room
        return document, bisect_right(sentences, token, first, last) - 1, token

    def _pair(
        self, document: int, start: int, end: int, limit: int, point: int, draws: list[float]
    ) -> tuple[Spans, int]:
        """A pair of at most `limit` tokens from `start` on, and where the text after it begins."""
        short, cut, coin, where, front_a, front_b = draws
        sentences = self._sentences
        target = 2 + int(short / SHORT_SHARE * (limit - 1)) if short < SHORT_SHARE else limit
        first, last = self._documents[2 * document], self._documents[2 * document + 1]
        second = bisect_right(sentences, start, first, last)
        after = bisect_left(sentences, start + target, second, last)
        if after > second:
            middle, stop = sentences[second + int(cut * (after - second))], sentences[after]
        else:
            # One sentence is cut in two. Always calling it random, as the original code does, would
            # leave a corpus of one-sentence documents with a single label.
            stop = min(sentences[after], start + limit)
            middle = start + 1 + int(cut * (stop - start - 1))

        b_start, b_length = middle, stop - middle
        is_random = coin < 0.5 or b_length == 0
        if is_random:
            other, sentence, b_start = self._locate(self._elsewhere(document, point, where))
            other_last = self._documents[2 * other + 1]
            # B takes the form that the true one has, so that only its meaning gives it away.
            if after > second:
                b_start, wanted = sentences[sentence], min(start + target, end) - middle
                b_stop = sentences[bisect_left(sentences, b_start + wanted, sentence, other_last)]
            elif stop == sentences[after]:
                b_stop = sentences[sentence + 1]
                b_start = max(b_stop - max(b_length, 1), min(sentences[sentence] + 1, b_stop - 1))
            else:
                b_stop = min(b_start + b_length, sentences[other_last])
            b_length = b_stop - b_start

        # The longer side loses tokens, from its front or its back.
        a_length, b_length = middle - start, min(b_length, limit)
        b_kept = min(b_length, max(limit - a_length, limit // 2))
        a_kept = min(a_length, limit - b_kept)
        a_start = start + int(front_a * (a_length - a_kept + 1))
        b_start += int(front_b * (b_length - b_kept + 1))
        return Spans(a_start, a_kept, b_start, b_kept, is_random), stop

    def _elsewhere(self, document: int, point: int, draw: float) -> int:
        """A point in another document or, if there is little else, far from `point`."""
        start, end = self._line[document], self._line[document + 1]
        if end - start > DOMINANT_SHARE * self.extent:
            return (point + int((0.25 + draw / 2) * self.extent)) % self.extent
        return (end + int(draw * (self.extent - (end - start)))) % self.extent
