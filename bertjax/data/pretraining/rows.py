"""Packed rows. Each is a function of (corpus, settings, seed, row number) and nothing else."""

import zlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from bertjax.batch import Inputs, Targets
from bertjax.config.documentation import documented
from bertjax.config.schema import RowConfig
from bertjax.data.corpus.prepared import Split
from bertjax.data.corpus.statistics import Statistics
from bertjax.data.hashing import hash_of, shuffled, uniform
from bertjax.data.pretraining.packing import as_targets, pack
from bertjax.data.pretraining.pairs import DRAWS, Planner, Spans
from bertjax.rounding import divide_up
from bertjax.tokenization.tokenizer import Tokenizer


@documented
@dataclass
class PackedRows:
    """Some rows, as an objective draws its targets from them. The arrays are [rows, length]."""

    inputs: Inputs
    """What the model will see. An objective that hides tokens replaces it."""
    token_ids: np.ndarray
    """The text, whatever has been hidden."""
    ordinary: np.ndarray
    """Which tokens are neither special nor padding."""
    random_second: Targets
    """At each sequence's start: 1 if its second text is from elsewhere."""
    keys: np.ndarray
    """One for each row, from which its random choices follow."""
    rewritten: np.ndarray
    """One for each row: whether it has been given another text since it was packed."""
    progress: float
    """The share of the run that is done."""

    def uniform(self, purpose: str, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """A number in [0, 1) for each token of `rows`. Each `purpose` has its own, the same at every call."""
        keys = hash_of(self.keys[rows] ^ np.uint64(zlib.crc32(purpose.encode()) << 32), 0)
        return uniform(keys[:, None], np.arange(self.token_ids.shape[1]))

    def targets(self, chosen: np.ndarray, labels: np.ndarray) -> Targets:
        """At the `chosen` tokens. `labels` has a number, or an array, for every token."""
        rows, positions = np.nonzero(chosen)
        return as_targets(self.token_ids.shape, rows, positions, np.asarray(labels)[rows, positions])


class Packer:
    """An endless series of rows. Each `per_epoch` of them pass over the split once."""

    def __init__(self, split: Split, tokenizer: Tokenizer, config: RowConfig, *, pairs: bool) -> None:
        self.config, self.tokenizer, self._tokens = config, tokenizer, split.tokens
        self.planner = Planner(split, config.seq_len, tokenizer.frame, pairs=pairs)
        self.statistics = Statistics(split, len(tokenizer))
        self.per_epoch = divide_up(self.planner.extent, config.seq_len - self.planner.specials)
        self.is_ordinary = np.ones(len(tokenizer), bool)
        self.is_ordinary[tokenizer.special_ids] = False
        self._order_key, self._phase_key, self._pair_key, self._row_key = hash_of(config.seed, np.arange(4))

    def rows(self, numbers: ArrayLike, progress: float = 1) -> PackedRows:
        numbers, planner = np.asarray(numbers, np.int64), self.planner
        counters = np.arange(planner.max_sequences * DRAWS).reshape(-1, DRAWS)
        draws = uniform(hash_of(self._pair_key, numbers)[:, None, None], counters)
        plans = list(map(planner.row, self._starting_points(numbers).tolist(), draws.tolist()))
        inputs, random_second = self._pack(plans, self._tokens)
        ids, keys = np.array(inputs.token_ids), hash_of(self._row_key, numbers)
        rewritten = np.zeros(len(ids), bool)
        return PackedRows(inputs, ids, self.is_ordinary[ids], random_second, keys, rewritten, progress)

    def rewrite(
        self, rows: PackedRows, chosen: np.ndarray, plans: list[list[Spans]], tokens: np.ndarray
    ) -> None:
        """The `chosen` rows become those that `plans` make of `tokens`."""
        if not plans:
            return
        new = self._pack(plans, tokens)[0]
        rows.inputs = Inputs(*map(np.array, rows.inputs))
        for array, values in zip(rows.inputs, new, strict=True):
            np.asarray(array)[chosen] = values
        rows.token_ids[chosen] = new.token_ids
        rows.ordinary = self.is_ordinary[rows.token_ids]
        rows.rewritten[chosen] = True

    def _pack(self, plans: list[list[Spans]], tokens: np.ndarray) -> tuple[Inputs, Targets]:
        return pack(plans, tokens, self.tokenizer, self.planner.length, self.planner.max_sequences)

    def _starting_points(self, numbers: np.ndarray) -> np.ndarray:
        """Evenly spaced, in shuffled order. Each epoch shifts them, so no cut falls in one place for ever."""
        epochs, places = np.divmod(numbers, self.per_epoch)
        windows = shuffled(places, self.per_epoch, hash_of(self._order_key, epochs))
        points = (windows + uniform(self._phase_key, epochs)) * (self.planner.extent / self.per_epoch)
        return points.astype(np.int64) % self.planner.extent
