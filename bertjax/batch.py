"""The one form in which text reaches a model: packed rows, and targets gathered along them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:  # It would import JAX, for which `prepare` does not wait.
    from jaxtyping import ArrayLike, Float, Int, Real


class Inputs(NamedTuple):
    """Rows of one or more sequences each. Attention and positions stop at a sequence's borders.

    Each array is [rows, length]. `token_ids` are the tokens, `type_ids` their segments, and `positions` count
    from 0 in each sequence. `sequence_ids` count from 1 in each row, and are 0 for padding.
    """

    token_ids: Int[ArrayLike, "rows length"]
    type_ids: Int[ArrayLike, "rows length"]
    positions: Int[ArrayLike, "rows length"]
    sequence_ids: Int[ArrayLike, "rows length"]

    @classmethod
    def padded(cls, token_ids: ArrayLike, type_ids: ArrayLike = 0, mask: ArrayLike = 1) -> "Inputs":
        """One sequence a row, as transformers' `input_ids`, `token_type_ids` and `attention_mask`."""
        positions = np.arange(np.shape(token_ids)[1])
        zeros = np.zeros(np.shape(token_ids), np.int32)
        return cls(token_ids, type_ids + zeros, positions + zeros, mask + zeros)


class Targets(NamedTuple):
    """What a head should say at some positions of each row. Unused slots have weight 0.

    `positions` and `weights` are [rows, slots]. `labels` are too, or [rows, slots, ...] if each is an array.
    """

    positions: Int[ArrayLike, "rows slots"]
    labels: Real[ArrayLike, "rows slots ..."]
    weights: Float[ArrayLike, "rows slots"]


class Batch(NamedTuple):
    inputs: Inputs
    targets: dict[str, Targets]
    """By the name of the head that they train."""

    def only(self, rows: np.ndarray) -> "Batch":
        def take(part: Any) -> Any:
            if isinstance(part, tuple):
                return type(part)(*map(take, part))
            return None if part is None else np.asarray(part)[rows]

        return Batch(take(self.inputs), {head: take(wanted) for head, wanted in self.targets.items()})
