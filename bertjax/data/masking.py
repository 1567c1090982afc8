"""Choosing the tokens to predict, and hiding them."""

import math

import numpy as np

from bertjax.batch import Inputs, Targets
from bertjax.config import RowConfig
from bertjax.data.hashing import hash_of, uniform
from bertjax.data.packing import as_targets
from bertjax.tokenizer import CONTINUATION, Tokenizer


class Masker:
    def __init__(self, tokenizer: Tokenizer, config: RowConfig, max_sequences: int, specials: int) -> None:
        self._config = config
        self._mask_id = tokenizer.special_id("mask")
        self._is_ordinary = np.ones(len(tokenizer), bool)
        self._is_ordinary[tokenizer.special_ids] = False
        self._ordinary = np.flatnonzero(self._is_ordinary)
        self._continues = np.array([each.startswith(CONTINUATION) for each in tokenizer.vocabulary])
        # Rounding, or the minimum of one target, adds at most this much to a sequence's share.
        rate = config.mask_rate
        excess = max(0.5, 1 - rate)
        bounds = (rate * (config.seq_len - n * specials) + n * excess for n in (1, max_sequences))
        self.slots = math.floor(max(bounds) + 1e-9)

    def mask(self, inputs: Inputs, keys: np.ndarray) -> tuple[Inputs, Targets]:
        """The paper's masking: max(1, round(rate x n)) of each sequence's n ordinary tokens."""
        token_ids = np.array(inputs.token_ids)
        rows, columns = np.nonzero(self._is_ordinary[token_ids])
        labels = token_ids[rows, columns]
        sequence = np.asarray(inputs.sequence_ids)[rows, columns] + rows * self._config.seq_len
        sequence = np.cumsum(np.diff(sequence, prepend=-1) != 0) - 1
        wanted = np.maximum(1, np.rint(self._config.mask_rate * np.bincount(sequence))).astype(np.int64)
        bits = hash_of(keys[rows], columns)

        chosen = np.zeros(len(rows), bool)
        if self._config.whole_word:
            begins = ~self._continues[labels] | (np.diff(columns, prepend=-2) != 1)
            word = begins.cumsum() - 1
            chosen = _choose(sequence[begins], np.bincount(word), bits[begins], wanted)[word]
            # Where every word is longer than the quota, pieces are masked instead.
            wanted[sequence[chosen]] = 0
        chosen |= _choose(sequence, np.ones_like(sequence), bits, wanted)

        rows, columns, labels, bits = rows[chosen], columns[chosen], labels[chosen], bits[chosen]
        masked, same, _ = self._config.mask_mix
        fate = uniform(bits, 0)
        random = self._ordinary[(uniform(bits, 1) * len(self._ordinary)).astype(np.int64)]
        shown = np.where(fate < masked + same, labels, random)
        token_ids[rows, columns] = np.where(fate < masked, self._mask_id, shown)
        targets = as_targets((len(token_ids), self.slots), rows, columns, labels)
        return inputs._replace(token_ids=token_ids), targets

    def next_tokens(self, inputs: Inputs) -> Targets:
        """Left to right: each column predicts the next one, unless that is a special token."""
        following = np.roll(inputs.token_ids, -1, axis=1)
        columns = np.broadcast_to(np.arange(following.shape[1], dtype=np.int32), following.shape)
        return Targets(columns, following, self._is_ordinary[following].astype(np.float32))


def _choose(sequence: np.ndarray, sizes: np.ndarray, bits: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Goes through each sequence's units in random order, and takes each that still fits its quota."""
    chosen = np.zeros(len(sequence), bool)
    left = wanted.copy()
    queue = np.argsort(sequence << 40 | (bits >> np.uint64(24)).astype(np.int64))
    while len(queue := queue[sizes[queue] <= left[sequence[queue]]]):
        owner, size = sequence[queue], sizes[queue]
        totals = np.bincount(owner, size, len(left)).astype(np.int64)
        fits = size.cumsum() - (totals.cumsum() - totals)[owner] <= left[owner]
        chosen[queue[fits]] = True
        left -= np.bincount(owner[fits], size[fits], len(left)).astype(np.int64)
        queue = queue[~fits]
    return chosen
