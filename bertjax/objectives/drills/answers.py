"""Late in a run, most rows become a made-up question and its passage: where is the answer?

A row has only one, so this loss is noisy. Any earlier, it would drown the others.
"""

from functools import partial

import numpy as np
from jax import Array

from bertjax.batch import Targets
from bertjax.data.pretraining.pairs import Spans
from bertjax.data.pretraining.questions import SHORTEST, Asker
from bertjax.data.pretraining.rows import PackedRows, Packer
from bertjax.model.ops.losses import END, OTHER, START, span_loss
from bertjax.objectives.drills.base import Drill, everywhere, plain_text

_BEGINS = 0.8
"""As a share of the run."""
_SHARE_OF_ROWS = 0.8


class Answers(Drill):
    weight = 0.4
    outputs = 2

    def __init__(self, packer: Packer) -> None:
        super().__init__(packer)
        self._asker = Asker(packer.statistics, self.tokenizer.joins.left)

    def draw(self, rows: PackedRows) -> Targets:
        labels, weights = np.zeros(rows.token_ids.shape, np.int32), np.zeros(rows.token_ids.shape, np.float32)
        length, frame = self.config.seq_len, self.tokenizer.frame
        ends = np.minimum(rows.ordinary.sum(1), length - frame.size(pair=True))
        (chosen,) = np.nonzero((rows.uniform("asked")[:, 0] < _SHARE_OF_ROWS) & (ends >= 3 * SHORTEST))
        if rows.progress < _BEGINS or not len(chosen):
            return Targets(everywhere(rows), labels, weights)

        text, ends = plain_text(rows, chosen), ends[chosen]
        asked = self._asker.ask(text, ends, partial(rows.uniform, rows=chosen))
        starts = range(0, text.size, length)
        plans = [
            [Spans(text.size + start, size, start + size, end - size)]
            for start, size, end in zip(starts, asked.sizes, ends, strict=True)
        ]
        self.packer.rewrite(rows, chosen, plans, np.append(text, asked.tokens))
        labels[chosen] = OTHER * np.asarray(rows.inputs.sequence_ids)[chosen]
        for bit, places in (START, asked.first), (END, asked.last):
            positions = np.where(asked.answered, frame.second_start(0) + places, 0)
            labels[chosen, positions] |= bit
            weights[chosen, positions] += 1
        return Targets(everywhere(rows), labels, weights)

    def loss(self, logits: Array, targets: Targets) -> Array:
        return span_loss(logits, targets.labels, sequence_ids=1)
