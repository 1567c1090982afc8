"""ltr: each position predicts the next token, unless that is a special one."""

import numpy as np

from bertjax.batch import Targets
from bertjax.data.pretraining.rows import PackedRows
from bertjax.objectives.base import WordObjective


class LeftToRight(WordObjective):
    causal = True

    def draw(self, rows: PackedRows) -> Targets:
        following, ordinary = np.roll(rows.token_ids, -1, axis=1), np.roll(rows.ordinary, -1, axis=1)
        positions = np.broadcast_to(np.arange(following.shape[1], dtype=np.int32), following.shape)
        return Targets(positions, following, ordinary.astype(np.float32))
