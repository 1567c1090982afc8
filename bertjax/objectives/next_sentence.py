"""nsp: does a pair's second text follow its first (0), or is it from elsewhere (1)?"""

from bertjax.batch import Targets
from bertjax.config.schema import RowConfig
from bertjax.data.pretraining.rows import PackedRows, Packer
from bertjax.objectives.base import ClassObjective


class NextSentence(ClassObjective):
    head = "nsp"
    pairs = pooled = True

    def __init__(self, packer: Packer) -> None:
        super().__init__(packer)
        if self.config.drills:
            # Once it takes hold, its few targets give gradients several times as large as the words' many.
            self.weight = 0.1

    def draw(self, rows: PackedRows) -> Targets:
        return rows.random_second

    @classmethod
    def positions_read(cls, config: RowConfig) -> int:
        return 2  # A row holds about two sequences.
