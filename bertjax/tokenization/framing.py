"""The special tokens that make one text, or a pair, into a sequence."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple


class Framed(NamedTuple):
    token_ids: "array[int]"
    segments: tuple[int, int]
    """The lengths of the first and the second."""
    cut: bool = False
    """Whether some of the text was left out."""


class Frame(NamedTuple):
    """`opening first closing`, or `opening first between second closing`."""

    opening: tuple[int, ...]
    between: tuple[int, ...]
    closing: tuple[int, ...]
    marks_second: bool
    """Whether a pair's second text, with what closes it, is the second segment."""

    def size(self, pair: bool) -> int:
        return len(self.opening) + len(self.closing) + (len(self.between) if pair else 0)

    def second_start(self, first: int) -> int:
        """Where a pair's second text starts, if the first has that many tokens."""
        return len(self.opening) + first + len(self.between)

    def around(self, first: Sequence[int], second: Sequence[int] | None = None) -> Framed:
        if second is None:
            ids = array("i", [*self.opening, *first, *self.closing])
            return Framed(ids, (len(ids), 0))
        ids = array("i", [*self.opening, *first, *self.between, *second, *self.closing])
        border = self.second_start(len(first)) if self.marks_second else len(ids)
        return Framed(ids, (border, len(ids) - border))

    def within(self, max_len: int, first: Sequence[int], second: Sequence[int] | None = None) -> Framed:
        """The same in at most `max_len` tokens. The longer text loses its end first."""
        room = max_len - self.size(second is not None)
        if len(first) + len(second or ()) <= room:
            return self.around(first, second)
        if second is None:
            return self.around(first[:room])._replace(cut=True)
        half = (room + 1) // 2 if len(first) > len(second) else room // 2
        kept = min(len(first), max(room - len(second), half))
        return self.around(first[:kept], second[: room - kept])._replace(cut=True)
