"""Dropout whose bits are a hash of (seed, step, site, global row, element).

There is no generator state, so the bits do not depend on devices or restarts, and the hash fuses into
the operation next to it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int, UInt32

from bertjax.model.ops.bits import hash32


class Noise(NamedTuple):
    """The source of one step's dropout. A model that is given none drops nothing.

    `Noise.for_step` makes the `keys`.
    """

    keys: UInt32[Array, " rows"]

    @classmethod
    def for_step(cls, seed: ArrayLike, step: ArrayLike, rows: Int[ArrayLike, " rows"]) -> "Noise":
        """For that `seed` and `step`. `rows` numbers the batch's rows within the step."""
        return cls(hash32(hash32(hash32(seed, 1), step), rows))


def site(noise: Noise | None, number: ArrayLike) -> Noise | None:
    """Independent noise for the `number`th place that needs some."""
    return None if noise is None else Noise(hash32(noise.keys, number + 1))


def dropout(
    x: Float[Array, "rows ... width"], rate: float, noise: Noise | None, vectors: Int[Array, "#rows ..."]
) -> Array:
    """`vectors` numbers x's vectors within their row, so that a subset gets the bits it has in the whole."""
    if noise is None or rate == 0:
        return x
    vector_keys = hash32(noise.keys.reshape(-1, *[1] * (x.ndim - 2)), vectors)
    bits = hash32(vector_keys[..., None], jnp.arange(x.shape[-1]))
    return jnp.where(bits >= jnp.uint32(round(rate * 2**32)), x * (1 / (1 - rate)), 0)
