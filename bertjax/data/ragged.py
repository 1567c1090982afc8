"""Many ranges of different lengths, laid end to end."""

from collections.abc import Iterator

import numpy as np

_AT_ONCE = 2**15


def ranks_within(counts: np.ndarray) -> np.ndarray:
    """0, 1, ..., count - 1 for each count in turn."""
    return np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)


def ranges(starts: np.ndarray, counts: np.ndarray, step: int = 1) -> Iterator[np.ndarray]:
    """`range(start, start + count * step, step)` for each in turn, in arrays of bounded size."""
    ends = counts.cumsum()
    origins = starts - (ends - counts) * step
    for first in range(0, int(counts.sum()), _AT_ONCE):
        places = np.arange(first, min(first + _AT_ONCE, ends[-1]))
        yield origins[np.searchsorted(ends, places, "right")] + places * step
