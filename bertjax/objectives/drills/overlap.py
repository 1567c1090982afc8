"""At a pair's first token: how much do its texts share? Rare tokens count most.

Neighbouring texts share little, so some rows become short texts, each paired with an edited copy.
"""

import numpy as np
import optax
from flax import nnx
from jax import Array

from bertjax.batch import Targets
from bertjax.config.schema import RowConfig
from bertjax.data.pretraining.packing import as_targets
from bertjax.data.pretraining.pairs import Spans
from bertjax.data.pretraining.rows import PackedRows
from bertjax.model.dropout import Noise
from bertjax.model.encoder import Encoder
from bertjax.model.heads import Hidden, LinearHead, Logits
from bertjax.objectives.drills.base import Drill, plain_text
from bertjax.objectives.next_sentence import NextSentence

_SHARE_OF_ROWS = 0.06
_SHORTEST, _LONGEST = 6, 28
"""Tokens in a text that is copied."""


class _PooledHead(LinearHead):
    def __call__(self, x: Hidden, encoder: Encoder, noise: Noise | None) -> Logits:
        return self.dense(encoder.pool(x))


class Overlap(Drill):
    weight = 0.5

    def draw(self, rows: PackedRows) -> Targets:
        self._write_copies(rows)
        starts = (np.asarray(rows.inputs.positions) == 0) & (np.asarray(rows.inputs.sequence_ids) > 0)
        rarity, borders = self.rarity(rows), np.flatnonzero(starts)
        shared = np.add.reduceat((rarity * self.shared(rows)).ravel(), borders)
        whole = np.add.reduceat(rarity.ravel(), borders)
        shape, (numbers, positions) = (len(starts), self.packer.planner.max_sequences), np.nonzero(starts)
        return as_targets(shape, numbers, positions, shared / np.maximum(whole, 1e-6))

    def _write_copies(self, rows: PackedRows) -> None:
        chance, length = rows.uniform("copies")[:, :2].T
        sizes, planner = rows.ordinary.sum(1), self.packer.planner
        (chosen,) = np.nonzero((chance < _SHARE_OF_ROWS) & (sizes >= 3 * _SHORTEST) & ~rows.rewritten)
        text, sizes = plain_text(rows, chosen), sizes[chosen, None]
        lengths = np.minimum(_SHORTEST + length[chosen, None] * (_LONGEST - _SHORTEST), sizes // 3).astype(
            int
        )

        # Each copy has its own share of its tokens replaced, two at a time, from half a row away.
        places = np.arange(planner.length)
        share = np.take_along_axis(rows.uniform("copies' edits", chosen), places // lengths, 1)
        replaced = rows.uniform("edited tokens", chosen)[:, places // 2] < share
        copies = np.where(replaced, np.take_along_axis(text, (places + sizes // 2) % sizes, 1), text)

        plans = []
        for number, (length, trims) in enumerate(
            zip(lengths[:, 0], rows.uniform("trims", chosen), strict=True)
        ):
            count = min(planner.length // (2 * length + planner.specials), sizes[number, 0] // length)
            starts = number * planner.length + length * np.arange(min(count, planner.max_sequences))
            # One text loses some of its front, and the other some of its end.
            cuts = (trims[: 2 * len(starts)].reshape(-1, 2) * length / 4).astype(int)
            plans.append(
                [
                    Spans(start, length - end, text.size + start + front, length - front)
                    for start, (front, end) in zip(starts, cuts, strict=True)
                ]
            )
        self.packer.rewrite(rows, chosen, plans, np.append(text, copies))

    @classmethod
    def make_head(cls, encoder: Encoder, width: int, rngs: nnx.Rngs) -> nnx.Module:
        return _PooledHead(1, width, rngs)

    def loss(self, logits: Array, targets: Targets) -> Array:
        return optax.sigmoid_binary_cross_entropy(logits[..., 0], targets.labels)

    @classmethod
    def positions_read(cls, config: RowConfig) -> int:
        return NextSentence.positions_read(config)
