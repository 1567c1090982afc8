"""Attention that reaches only so far, at a cost in proportion to the length.

A long row is cut into blocks. Each block, with the tokens in reach on both sides, is then a short row.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from bertjax.model.dropout import Noise
from bertjax.model.ops.bits import hash32
from bertjax.rounding import divide_up


class Blocks(NamedTuple):
    size: int
    reach: int

    @classmethod
    def of(cls, reach: int, fused: bool) -> "Blocks":
        """A kernel also computes outputs for the margins, so its blocks are longer."""
        return cls((6 if fused else 2) * reach, reach)

    @property
    def span(self) -> int:
        return self.size + 2 * self.reach

    def with_margins(self, x: Array, fill: int = 0) -> Array:
        """[rows, length, ...] to [rows x blocks, span, ...]."""
        end = divide_up(x.shape[1], self.size) * self.size
        padding = [(0, 0), (self.reach, end + self.size - self.reach - x.shape[1])]
        x = jnp.pad(x, padding + [(0, 0)] * (x.ndim - 2), constant_values=fill)
        # Two reshapes, since a gather's gradient would be a scatter.
        starts, ends = (
            x[:, shift : shift + end].reshape(-1, self.size, *x.shape[2:]) for shift in (0, self.size)
        )
        return jnp.concatenate([starts, ends[:, : 2 * self.reach]], 1)

    def middle(self, x: Array) -> Array:
        return x[:, self.reach : self.reach + self.size]

    def noise(self, noise: Noise | None, sequence_ids: Int[Array, "rows length"]) -> Noise | None:
        numbers = jnp.arange(divide_up(sequence_ids.shape[1], self.size))
        return None if noise is None else Noise(hash32(noise.keys[:, None], numbers).ravel())


def keys_per_query(length: int, reach: int) -> int:
    return min(length, Blocks.of(reach, fused=False).span)
