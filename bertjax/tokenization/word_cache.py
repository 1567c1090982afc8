"""Text cut wherever the tokenizer surely cuts too. The pieces repeat, so each is handled only once."""

import string
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from bertjax.tokenization.tokenizer import Tokenizer

_HELD_BYTES = 150_000_000
_BYTES_PER_ENTRY = 150
_SPACE, _MARK, _HAN = 1, 2, 3


class _Cut(NamedTuple):
    distinct: list[str]
    order: Any
    """An Arrow array: each piece of the texts, by its place in `distinct`."""
    borders: np.ndarray
    """Each text's first piece, and the one after the last text."""


def _cut(texts: list[str], tokenizer: Tokenizer) -> _Cut:
    encoded = [text.encode() for text in tokenizer.for_corpora.spaced(texts)]
    joined, starts = b"".join(encoded), _offsets(encoded)
    cuts = _before_spaces(joined) if tokenizer.pipeline else _between_berts_words(joined, tokenizer)
    cuts[starts] = True
    offsets = np.flatnonzero(cuts)
    pieces = _arrow("large_string", offsets, joined).dictionary_encode()
    return _Cut(pieces.dictionary.to_pylist(), pieces.indices, np.searchsorted(offsets, starts))


def _before_spaces(joined: bytes) -> np.ndarray:
    """A run of spaces stays whole, with the word after it, since they may share a token."""
    data = np.frombuffer(b"   " + joined, np.uint8)
    spaces = np.flatnonzero(data[3:] == ord(" "))
    third_last, second_last, last = data[spaces], data[spaces + 1], data[spaces + 2]
    # All other spaces lie among U+0080 to U+00BF, U+1680 to U+16BF, U+2000 to U+207F and U+3000 to U+303F.
    wide = (third_last >= 0xE1) & (third_last <= 0xE3) & np.isin(second_last, (0x80, 0x81, 0x9A))
    cuts = np.zeros(len(joined) + 1, bool)
    cuts[spaces] = (last > ord(" ")) & (second_last != 0xC2) & ~wide
    return cuts


def _between_berts_words(joined: bytes, tokenizer: Tokenizer) -> np.ndarray:
    kinds = np.frombuffer(joined.translate(_kinds_of_byte(tokenizer)), np.uint8)
    cuts = np.append(kinds > 0, True)
    cuts[1:] |= kinds == _MARK
    han = np.flatnonzero(kinds == _HAN)
    # U+4DC0 to U+4DFF share their first byte with Han characters, but are hexagrams.
    data = np.frombuffer(joined, np.uint8)
    hexagram = (data[han] == 0xE4) & (data[han + 1] == 0xB7)
    cuts[han[hexagram]] = False
    cuts[han[~hexagram] + 3] = True
    return cuts


def _kinds_of_byte(tokenizer: Tokenizer) -> bytes:
    kinds = np.zeros(256, np.uint8)
    # An added token is matched first, and may hold anything.
    if not any(" " in token.content for token in tokenizer.added):
        kinds[ord(" ")] = _SPACE
    if not tokenizer.added and not tokenizer.mecab:
        kinds[list(string.punctuation.encode())] = _MARK
        kinds[0xE4:0xEA] = _HAN * tokenizer.split_cjk
    return kinds.tobytes()


def _offsets(items: list[bytes]) -> np.ndarray:
    return np.append(0, np.fromiter(map(len, items), np.int64, len(items)).cumsum())


def _arrow(kind: str, offsets: np.ndarray, data: bytes) -> Any:
    import pyarrow

    buffers = [None, pyarrow.py_buffer(offsets), pyarrow.py_buffer(data)]
    return pyarrow.Array.from_buffers(pyarrow.type_for_alias(kind), len(offsets) - 1, buffers)


def _view(array: Any, buffer: int, dtype: Any, count: int) -> np.ndarray:
    # Not to_numpy, which takes the time to import pandas.
    return np.frombuffer(array.buffers()[buffer] or b"", dtype, count)


def _size(raw_words: Iterable[str]) -> int:
    return sum(_BYTES_PER_ENTRY + 4 * len(word) for word in raw_words)


class WordCache:
    """Gives the tokenizer's ids, several times as fast if its words can be told apart beforehand."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._dtype = tokenizer, tokenizer.dtype
        self._backend = tokenizer.for_corpora.backend
        self._known: dict[str, bytes] = {}
        self._held = 0

    def encode(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """All the texts' ids, end to end, and how many each has."""
        if self._tokenizer.pipeline and not self._tokenizer.pipeline.cuts_at_spaces:
            whole = [encoding.ids for encoding in self._backend.encode_batch_fast(texts)]
            return np.fromiter(chain.from_iterable(whole), self._dtype), np.fromiter(
                map(len, whole), np.int64
            )
        distinct, order, borders = _cut(texts, self._tokenizer)
        ids = self._ids(distinct)
        gathered = _arrow("large_binary", _offsets(ids), b"".join(ids)).take(order)
        starts = _view(gathered, 1, np.int64, len(order) + 1)[borders] // self._dtype.itemsize
        return _view(gathered, 2, self._dtype, starts[-1]), np.diff(starts)

    def _ids(self, raw_words: list[str]) -> list[bytes]:
        if self._held > _HELD_BYTES:
            self._known, self._held = {}, 0
        found: list[Any] = list(map(self._known.get, raw_words))
        missing = [n for n, tokens in enumerate(found) if tokens is None]
        self._held += _size(raw_words[n] for n in missing)
        for start in range(0, len(missing), 512):
            numbers = missing[start : start + 512]
            encoded = self._backend.encode([raw_words[n] for n in numbers], is_pretokenized=True)
            ids = np.array(encoded.ids, self._dtype).tobytes()
            starts = (
                np.array(encoded.word_ids).searchsorted(np.arange(len(numbers) + 1)) * self._dtype.itemsize
            )
            for n, (first, last) in zip(numbers, pairwise(starts.tolist()), strict=True):
                found[n] = self._known[raw_words[n]] = ids[first:last]
        return found


def count_words(texts: list[str], rules: Tokenizer) -> dict[str, int]:
    distinct, order, _ = _cut(texts, rules)
    return dict(zip(distinct, np.bincount(_view(order, 1, np.int32, len(order))).tolist(), strict=True))


def summed(counts: Iterable[Mapping[str, int]]) -> Counter[str]:
    """In bounded memory: when it runs short, the rarest are forgotten."""
    total: Counter[str] = Counter()
    held = 0
    for count in counts:
        held += _size(raw_word for raw_word in count if raw_word not in total)
        total.update(count)
        if held > _HELD_BYTES:
            # Short ones stay longest, so that rare characters do.
            ranked = sorted(sorted(total, key=len), key=total.__getitem__, reverse=True)
            sizes = np.fromiter((_size([raw_word]) for raw_word in ranked), np.int64).cumsum()
            kept = ranked[: np.searchsorted(sizes, _HELD_BYTES // 2)]
            total, held = Counter({raw_word: total[raw_word] for raw_word in kept}), _HELD_BYTES // 2
    return total
