"""Sampled softmax (Jean et al. 2015): each step sets the right word against a sample of the vocabulary."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from bertjax.model.ops.bits import hash32


class Sample(NamedTuple):
    tokens: Int[Array, " size"]
    log_expected: Float[Array, " size"]
    """Of how often each is expected in a sample."""


class Sampler:
    """Common tokens are in every sample, and the others by their count to the power of 3/4."""

    def __init__(self, counts: Int[np.ndarray, " vocabulary"], size: int) -> None:
        self._order = np.argsort(-counts, kind="stable").astype(np.int32)
        shares = counts[self._order] ** 0.75
        # What a share is worth if the n commonest are certain, for each n.
        worth = (size - np.arange(size)) / shares[::-1].cumsum()[::-1][:size]
        expected = np.minimum(shares * worth[np.argmax(shares[:size] * worth <= 1)], 1)
        # Tokens lie end to end on a line of integers, and one is drawn from each stretch of it.
        self._size, self._stretch = size, (2**31 - 1) // size
        self._ends = np.rint(expected.cumsum() * self._stretch).astype(np.int32)
        self._log_expected = np.log(expected).astype(np.float32)

    def draw(self, seed: ArrayLike, step: ArrayLike) -> Sample:
        """The same on every device."""
        numbers = jnp.arange(self._size)
        offsets = (hash32(hash32(hash32(seed, 2), step), numbers) % self._stretch).astype(jnp.int32)
        # An accelerator makes all the comparisons sooner than it goes round a search's loop.
        method = "scan" if jax.default_backend() == "cpu" else "compare_all"
        ranks = jnp.searchsorted(self._ends[:-1], numbers * self._stretch + offsets, "right", method=method)
        return Sample(jnp.asarray(self._order)[ranks], jnp.asarray(self._log_expected)[ranks])


def sampled_cross_entropy(
    own: Float[Array, "*batch"], others: Float[Array, "*batch sample"], is_own: Array
) -> Float[Array, "*batch"]:
    """From the right word's logit and the sample's, each less the log of how often it is expected."""
    return jax.nn.softplus(jax.nn.logsumexp(jnp.where(is_own, -1e9, others), -1) - own)
