"""Taking held-out text out of the training documents that hold a copy of it."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Int

from bertjax.data.corpus.prepared import Split
from bertjax.data.hashing import hash_of
from bertjax.data.ragged import ranges, ranks_within

_LONG_SENTENCE = 16
"""Tokens. Shorter sentences, such as "He said nothing.", recur by chance."""
_MOST_RARE_COPIES = 2
_STRETCH, _STRIDE = 32, 16
"""So any shared run of 47 tokens is found, wherever its sentences were cut."""
_FILTER_BITS = 23


def copied_sentences(train: Split, held: Split, stated: bool) -> Int[np.ndarray, " sentences"]:
    """The numbers of the training sentences that give held-out text away. Both splits share their tokens.

    If the user has `stated` what to hold out, a short sentence counts too, unless it is a commonplace.
    """
    return np.union1d(_same_sentences(train, held, stated), _within_shared_stretches(train, held))


def without(documents: np.ndarray, sentences: np.ndarray) -> tuple[np.ndarray, int]:
    """The documents, cut where those sentences stood, and how many of them still have a part."""
    order = np.argsort(documents[:, 0])
    owners = order[np.searchsorted(documents[:, 0], sentences, "right", sorter=order) - 1]
    starts = np.concatenate([documents[:, 0], sentences + 1])
    ends = np.concatenate([documents[:, 1], sentences])
    owners = np.concatenate([np.arange(len(documents)), owners])
    parts = np.stack([bounds[np.lexsort((bounds, owners))] for bounds in (starts, ends)], 1)
    kept = parts[:, 0] < parts[:, 1]
    return parts[kept], len(np.unique(np.sort(owners)[kept]))


class _Hashes:
    """A set that is asked about far more values than it holds."""

    def __init__(self, values: list[np.ndarray]) -> None:
        self._sorted = np.unique(np.concatenate([*values, np.array([2**64 - 1], np.uint64)]))
        self._filter = np.zeros(2**_FILTER_BITS, bool)
        self._filter[self._sorted >> np.uint64(64 - _FILTER_BITS)] = True

    def holds(self, values: np.ndarray) -> Bool[np.ndarray, " values"]:
        found = self._filter[values >> np.uint64(64 - _FILTER_BITS)]
        found[found] = self._sorted[np.searchsorted(self._sorted, values[found])] == values[found]
        return found


def _same_sentences(train: Split, held: Split, stated: bool) -> np.ndarray:
    tokens, borders = train.tokens, train.sentences

    def numbers(split: Split) -> Iterator[np.ndarray]:
        return ranges(split.documents[:, 0], np.diff(split.documents).ravel())

    def outlines(sentences: np.ndarray) -> np.ndarray:
        """A hash of each one's length and a few of its tokens, which rules out nearly all cheaply."""
        starts, lengths = borders[sentences], borders[sentences + 1] - borders[sentences]
        hashes = lengths
        for quarter in range(4):
            hashes = hash_of(hashes, tokens[starts + lengths * quarter // 4])
        return hashes

    def content(sentence: int) -> bytes:
        return tokens[borders[sentence] : borders[sentence + 1]].tobytes()

    def like(split: Split, others: _Hashes) -> np.ndarray:
        return np.concatenate(
            [[], *(number[others.holds(outlines(number))] for number in numbers(split))]
        ).astype(int)

    suspects = like(train, _Hashes(list(map(outlines, numbers(held)))))
    copies: dict[bytes, list[int]] = {
        content(candidate): [] for candidate in like(held, _Hashes([outlines(suspects)]))
    }
    for sentence in suspects.tolist():
        copies.get(content(sentence), []).append(sentence)
    counts = [len(found) for found in copies.values() if found]
    # Sentences that match by chance mostly recur within the training text too.
    most_rare = _MOST_RARE_COPIES if stated and 2 * counts.count(1) > len(counts) else 0
    long = _LONG_SENTENCE * tokens.itemsize
    given_away = (found for text, found in copies.items() if len(text) >= long or len(found) <= most_rare)
    return np.array([sentence for found in given_away for sentence in found], int)


def _within_shared_stretches(train: Split, held: Split) -> np.ndarray:
    tokens, borders = train.tokens, train.sentences
    if len(tokens) < _STRETCH:
        return np.empty(0, int)
    stretches = np.lib.stride_tricks.sliding_window_view(tokens, _STRETCH)

    def starts(split: Split, stride: int) -> Iterator[np.ndarray]:
        counts = np.maximum((split.lengths() - _STRETCH) // stride + 1, 0)
        return ranges(borders[split.documents[:, 0]], counts, stride)

    def hashes(starts: np.ndarray) -> np.ndarray:
        words = stretches[starts].view(np.uint64)
        words ^= words >> np.uint64(32)
        return words @ (hash_of(0, np.arange(words.shape[1])) | np.uint64(1))

    held_out = _Hashes(list(map(hashes, starts(held, 1))))
    found = [np.empty(0, int)]
    for some in starts(train, _STRIDE):
        shared = some[held_out.holds(hashes(some))]
        first, last = (np.searchsorted(borders, shared + end, "right") - 1 for end in (0, _STRETCH - 1))
        found.append(np.unique(np.repeat(first, last - first + 1) + ranks_within(last - first + 1)))
    return np.concatenate(found)
