"""The batch builder: packed rows with the targets of a run's objectives."""

import numpy as np
from numpy.typing import ArrayLike

from bertjax.batch import Batch
from bertjax.config.schema import RowConfig
from bertjax.data.corpus.prepared import Corpus, Split
from bertjax.data.pretraining.rows import Packer
from bertjax.objectives.catalog import needs_of, objectives_in, trained_in
from bertjax.tokenization.tokenizer import Tokenizer


class Rows:
    """An endless series of pretraining rows from a corpus's `split`, in its `tokenizer`, as `config` says.

    Each `per_epoch` of them pass over the split once.
    """

    def __init__(self, split: Split, tokenizer: Tokenizer, config: RowConfig) -> None:
        self._packer = packer = Packer(split, tokenizer, config, pairs=needs_of(config.objective).pairs)
        self.config, self.planner, self.per_epoch = config, packer.planner, packer.per_epoch
        self.objectives = {head: kind(packer) for head, kind in trained_in(config).items()}

    def batch(self, numbers: ArrayLike, progress: float = 1) -> Batch:
        """The rows with these numbers, such as `range(step * size, (step + 1) * size)`.

        Drills depend on `progress`, the share of the run that is done.
        """
        rows = self._packer.rows(numbers, progress)
        targets = {head: objective.draw(rows) for head, objective in self.objectives.items()}
        for head in objectives_in(self.config.objective) if rows.rewritten.any() else ():
            weights = np.where(rows.rewritten[:, None], 0, targets[head].weights)
            targets[head] = targets[head]._replace(weights=weights)
        return Batch(rows.inputs, targets)


def held_out_rows(corpus: Corpus, objective: str, seq_len: int) -> Rows:
    """Always the paper's masks from seed 0, so that scores compare across seeds and masking settings."""
    return Rows(corpus.valid, corpus.tokenizer, RowConfig(objective=objective, seq_len=seq_len))
