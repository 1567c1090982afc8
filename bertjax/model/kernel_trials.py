"""Trying a fused kernel on the device at hand, against plain attention, before a job relies on it."""

import timeit
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bertjax.config.schema import ModelConfig
from bertjax.model.attention import attend
from bertjax.model.families.catalog import family_of
from bertjax.model.ops.kernels import Kernel
from bertjax.model.ops.matmul import hidden_type

_TIMED_TOKENS = 8192
"""Enough to fill a chip."""
_CLEARLY_SLOWER = 1.2
"""A closer race could end otherwise next time, and a resumed run would then round otherwise."""


def _with_gradients(kernel: Kernel | None, causal: bool, reach: int | None = None) -> Callable[..., Array]:
    def results(ids: Array, upstream: Array, *inputs: Array) -> Array:
        function = partial(
            attend, sequence_ids=ids, causal=causal, dtype=jnp.bfloat16, kernel=kernel, reach=reach
        )
        output, pull_back = jax.vjp(function, *inputs)
        return jnp.stack([output, *pull_back(upstream)]).reshape(4, -1)

    return jax.jit(results)


def kernel_fault(kernel: Kernel, config: ModelConfig, length: int) -> str | None:
    """What is wrong with it on this device, if anything, in its output or its gradients."""
    shape = 2, length, min(config.heads, 2), config.width // config.heads
    arrays = np.random.default_rng(0).standard_normal((4, *shape), np.float32)
    # Three sequences and padding in one row, and nothing but padding in the other.
    sequence_ids = (np.arange(length) * 7 // (2 * length) + 1) % 4 * np.array([[1], [0]])
    try:
        fused, plain = (
            np.concatenate(
                [
                    _with_gradients(candidate, config.causal, reach)(sequence_ids, *arrays)
                    for reach in family_of(config).reaches(config)
                ]
            )
            for candidate in (kernel, None)
        )
    except Exception as error:  # A missing library, an old chip or an odd shape each fail in their own way.
        return (str(error).strip() or repr(error)).splitlines()[0][:200]
    gap = np.max(np.linalg.norm(fused - plain, axis=1) / np.linalg.norm(plain, axis=1))
    return None if gap < 0.03 else f"it differs from plain attention by {gap:.0%}"


def is_slower(kernel: Kernel, config: ModelConfig, length: int) -> bool:
    """On short rows a kernel's own records can be as large as the scores that it saves."""
    rows = max(_TIMED_TOKENS // length, 1)
    array = jnp.ones((rows, length, config.heads, config.width // config.heads), hidden_type(jnp.bfloat16))
    arguments = jnp.ones((rows, length), jnp.int32), *[array] * 4

    def seconds(candidate: Kernel | None) -> float:
        function = _with_gradients(candidate, config.causal)
        return min(timeit.repeat(lambda: function(*arguments).block_until_ready(), repeat=8, number=1))

    return seconds(kernel) > _CLEARLY_SLOWER * seconds(None)
