"""Choosing the tokens to predict, and hiding them."""

import math

import numpy as np

from bertjax.batch import Inputs, Targets
from bertjax.data.hashing import hash_of, uniform
from bertjax.data.pretraining.packing import as_targets
from bertjax.data.pretraining.rows import Packer


class Masker:
    def __init__(self, packer: Packer) -> None:
        tokenizer, config, planner = packer.tokenizer, packer.config, packer.planner
        self._config = config
        self._mask_id = tokenizer.special_id("mask")
        self._is_ordinary = packer.is_ordinary
        self._ordinary = np.flatnonzero(self._is_ordinary)
        self._joins = tokenizer.joins if config.whole_word else None
        # Rounding, or the minimum of one target, adds at most this much to a sequence's share.
        rate = config.mask_rate
        excess = max(0.5, 1 - rate)
        bounds = (
            rate * (config.seq_len - n * planner.specials) + n * excess for n in (1, planner.max_sequences)
        )
        self.slots = math.floor(max(bounds) + 1e-9)

    def mask(self, inputs: Inputs, keys: np.ndarray) -> tuple[Inputs, Targets]:
        """The paper's masking: max(1, round(rate x n)) of each sequence's n ordinary tokens."""
        token_ids = np.array(inputs.token_ids)
        rows, positions = np.nonzero(self._is_ordinary[token_ids])
        labels = token_ids[rows, positions]
        sequence = np.asarray(inputs.sequence_ids)[rows, positions] + rows * self._config.seq_len
        sequence = np.cumsum(np.diff(sequence, prepend=-1) != 0) - 1
        wanted = np.maximum(1, np.rint(self._config.mask_rate * np.bincount(sequence))).astype(np.int64)
        bits = hash_of(keys[rows], positions)

        chosen = np.zeros(len(rows), bool)
        if self._joins:
            continues = self._joins.left[labels] & np.roll(self._joins.right[labels], 1)
            begins = ~continues | (np.diff(positions, prepend=-2) != 1)
            word = begins.cumsum() - 1
            chosen = _choose(sequence[begins], np.bincount(word), bits[begins], wanted)[word]
            # Where every word is longer than the quota, pieces are masked instead.
            wanted[sequence[chosen]] = 0
        chosen |= _choose(sequence, np.ones_like(sequence), bits, wanted)

        rows, positions, labels, bits = rows[chosen], positions[chosen], labels[chosen], bits[chosen]
        masked, same, _ = self._config.mask_mix
        fate = uniform(bits, 0)
        random = self._ordinary[(uniform(bits, 1) * len(self._ordinary)).astype(np.int64)]
        shown = np.where(fate < masked + same, labels, random)
        token_ids[rows, positions] = np.where(fate < masked, self._mask_id, shown)
        targets = as_targets((len(token_ids), self.slots), rows, positions, labels)
        return inputs._replace(token_ids=token_ids), targets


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
