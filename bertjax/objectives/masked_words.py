"""mlm: some tokens are hidden, and predicted from both sides."""

import math

from bertjax.batch import Targets
from bertjax.config.schema import RowConfig
from bertjax.data.pretraining.masking import Masker
from bertjax.data.pretraining.rows import PackedRows, Packer
from bertjax.objectives.base import WordObjective


class MaskedWords(WordObjective):
    def __init__(self, packer: Packer) -> None:
        super().__init__(packer)
        self._masker = Masker(packer)

    def draw(self, rows: PackedRows) -> Targets:
        rows.inputs, targets = self._masker.mask(rows.inputs, rows.keys)
        return targets

    @classmethod
    def positions_read(cls, config: RowConfig) -> int:
        return math.ceil(config.mask_rate * config.seq_len)
