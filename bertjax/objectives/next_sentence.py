"""nsp: does a pair's second text follow its first (0), or is it from elsewhere (1)?"""

from bertjax.batch import Targets
from bertjax.config.schema import RowConfig
from bertjax.data.pretraining.rows import PackedRows
from bertjax.objectives.base import ClassObjective


class NextSentence(ClassObjective):
    head = "nsp"
    pairs = pooled = True

    def draw(self, rows: PackedRows) -> Targets:
        return rows.random_second

    @classmethod
    def positions_read(cls, config: RowConfig) -> int:
        return 2  # A row holds about two sequences.
