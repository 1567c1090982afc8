"""What the drills share."""

import numpy as np
from jaxtyping import Bool, Float, Int

from bertjax.data.pretraining.rows import PackedRows, Packer
from bertjax.objectives.base import Objective

_COMMONEST_SURPRISE, _RARE_SURPRISE = 2.5, 9.5
"""In nats. Those of "the", and of a word that occurs once in 13,000."""


class Drill(Objective):
    """It draws after the run's objectives, which lose their targets in any row that it rewrites."""

    pairs = True
    whole_batch = False

    def __init__(self, packer: Packer) -> None:
        super().__init__(packer)
        self.packer = packer
        counts = packer.statistics.tokens
        surprise = np.log(counts.sum() / counts)
        rarity = np.interp(surprise, (_COMMONEST_SURPRISE, _RARE_SURPRISE), (0.04, 1))
        self._rarity = (rarity * packer.is_ordinary).astype(np.float32)

    def rarity(self, rows: PackedRows) -> Float[np.ndarray, "rows length"]:
        """Of each token that the model sees, up to 1. A special one has 0."""
        return self._rarity[np.asarray(rows.inputs.token_ids)]

    def shared(self, rows: PackedRows) -> Bool[np.ndarray, "rows length"]:
        """Which ordinary tokens the model sees in both texts of their pair."""
        token_ids, positions = np.asarray(rows.inputs.token_ids), np.asarray(rows.inputs.positions)
        starts = np.arange(token_ids.size).reshape(token_ids.shape) - positions
        separators = (token_ids == self.tokenizer.frame.between[-1]).cumsum()
        in_second = separators.reshape(token_ids.shape) > separators[starts]
        keys = 2 * (starts * len(self.tokenizer) + token_ids) + in_second
        # In order, a token's uses in the second text come straight after those in the first.
        order = (np.argsort(keys) + np.arange(0, keys.size, keys.shape[1])[:, None]).ravel()
        ordered, shared = keys.ravel()[order], np.zeros(keys.size, bool)
        groups = (np.diff(ordered // 2, prepend=-1) > 0).cumsum()
        shared[order] = (np.bincount(groups, np.diff(ordered, prepend=-1) > 0) == 2)[groups]
        return shared.reshape(keys.shape) & self.packer.is_ordinary[token_ids]


def plain_text(rows: PackedRows, chosen: np.ndarray) -> Int[np.ndarray, "chosen length"]:
    """The `chosen` rows with their ordinary tokens first, and none of them hidden."""
    order = np.argsort(~rows.ordinary[chosen], axis=1, kind="stable")
    return np.take_along_axis(rows.token_ids[chosen], order, 1)


def everywhere(rows: PackedRows) -> Int[np.ndarray, "rows length"]:
    return np.broadcast_to(np.arange(rows.token_ids.shape[1], dtype=np.int32), rows.token_ids.shape)
