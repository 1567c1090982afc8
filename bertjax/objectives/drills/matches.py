"""At each token: is it in the pair's other text too, and how many such tokens stand on either side of it?"""

import numpy as np
import optax
from jax import Array

from bertjax.batch import Targets
from bertjax.data.pretraining.rows import PackedRows
from bertjax.objectives.drills.base import Drill, everywhere

_REACH = 8
"""Tokens on each side that count as near."""
_MANY = 1.5
"""Rare tokens, at which a side's label is about two thirds."""


class Matches(Drill):
    outputs = 3

    def draw(self, rows: PackedRows) -> Targets:
        shared, rarity = self.shared(rows), self.rarity(rows)
        totals = np.pad(shared * rarity, [(0, 0), (_REACH + 1, _REACH)]).cumsum(1)
        windows = totals[:, _REACH:] - totals[:, :-_REACH]
        before, after = windows[:, : -_REACH - 1], windows[:, _REACH + 1 :]
        labels = np.stack([shared, 1 - np.exp(-before / _MANY), 1 - np.exp(-after / _MANY)], -1)
        return Targets(everywhere(rows), labels.astype(np.float32), (rarity > 0).astype(np.float32))

    def loss(self, logits: Array, targets: Targets) -> Array:
        return optax.sigmoid_binary_cross_entropy(logits, targets.labels).sum(-1)
