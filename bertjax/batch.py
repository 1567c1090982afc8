"""The one form in which text reaches a model: packed rows, and targets gathered along them."""

from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float, Int, Real


class Inputs(NamedTuple):
    """Rows of one or more sequences each. Attention and positions stop at a sequence's borders."""

    token_ids: Int[ArrayLike, "rows length"]
    type_ids: Int[ArrayLike, "rows length"]
    positions: Int[ArrayLike, "rows length"]
    sequence_ids: Int[ArrayLike, "rows length"]
    """Counts from 1 in each row. Padding is sequence 0."""

    @classmethod
    def padded(cls, token_ids: ArrayLike, type_ids: ArrayLike = 0, mask: ArrayLike = 1) -> "Inputs":
        """One sequence a row, as transformers' `input_ids`, `token_type_ids` and `attention_mask`."""
        columns = np.arange(np.shape(token_ids)[1])
        zeros = np.zeros(np.shape(token_ids), np.int32)
        return cls(token_ids, type_ids + zeros, columns + zeros, mask + zeros)


class Targets(NamedTuple):
    """What a head should say at some columns of each row. Unused slots have weight 0."""

    positions: Int[ArrayLike, "rows slots"]
    labels: Real[ArrayLike, "rows slots ..."]
    weights: Float[ArrayLike, "rows slots"]


class Batch(NamedTuple):
    inputs: Inputs
    targets: dict[str, Targets]
    """By the name of the head that they train."""

    def only(self, rows: np.ndarray) -> "Batch":
        def take(arrays: tuple[ArrayLike, ...]) -> list[np.ndarray]:
            return [np.asarray(each)[rows] for each in arrays]

        return Batch(
            Inputs(*take(self.inputs)), {head: Targets(*take(each)) for head, each in self.targets.items()}
        )
