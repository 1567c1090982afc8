"""Multi-head self-attention within the sequences of packed rows."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from bertjax.config.schema import ModelConfig
from bertjax.model.dropout import Noise, dropout
from bertjax.model.layers import Dense, all_positions, visibility
from bertjax.model.ops.kernels import Kernel
from bertjax.model.ops.matmul import matmul


def attend(
    query: Float[Array, "rows queries heads depth"],
    key: Float[Array, "rows length heads depth"],
    value: Float[Array, "rows length heads depth"],
    sequence_ids: Int[Array, "rows length"],
    positions: Int[Array, "rows queries"] | None = None,
    *,
    causal: bool,
    dtype: DTypeLike,
    kernel: Kernel | None = None,
    rate: float = 0,
    noise: Noise | None = None,
) -> Float[Array, "rows queries heads depth"]:
    """The queries are those at `positions`, or all. `kernel` is used wherever it gives the same result."""
    query *= query.shape[-1] ** -0.5
    if kernel and positions is None and (noise is None or rate == 0):
        query, key, value = (array.astype(dtype) for array in (query, key, value))
        return kernel(query, key, value, sequence_ids, causal).astype(jnp.float32)
    positions, heads = all_positions(sequence_ids) if positions is None else positions, query.shape[2]
    scores = matmul(query.swapaxes(1, 2), key.swapaxes(1, 2), dtype, flip_b=True)
    weights = jax.nn.softmax(
        jnp.where(visibility(sequence_ids, positions, causal)[:, None], scores, -jnp.inf)
    )
    weights = dropout(weights, rate, noise, positions[:, None, :] * heads + jnp.arange(heads)[:, None])
    return matmul(weights, value.swapaxes(1, 2), dtype).swapaxes(1, 2)


def kernel_fault(kernel: Kernel, config: ModelConfig, length: int) -> str | None:
    """What is wrong with it on this device, if anything, against plain attention and its gradients."""
    shape = 2, length, min(config.heads, 2), config.width // config.heads
    *inputs, upstream = np.random.default_rng(0).standard_normal((4, *shape), np.float32)
    # Three sequences and padding in one row, and nothing but padding in the other.
    sequence_ids = (np.arange(length) * 7 // (2 * length) + 1) % 4 * np.array([[1], [0]])

    def results(kernel: Kernel | None, ids: Array, upstream: Array, *inputs: Array) -> Array:
        function = partial(attend, sequence_ids=ids, causal=config.causal, dtype=jnp.bfloat16, kernel=kernel)
        output, pull_back = jax.vjp(function, *inputs)
        return jnp.stack([output, *pull_back(upstream)]).reshape(4, -1)

    try:
        fused, plain = (
            np.asarray(jax.jit(partial(results, candidate))(sequence_ids, upstream, *inputs))
            for candidate in (kernel, None)
        )
    except Exception as error:  # A missing library, an old chip or an odd shape each fail in their own way.
        return (str(error).strip() or repr(error)).splitlines()[0][:200]
    gap = np.max(np.linalg.norm(fused - plain, axis=1) / np.linalg.norm(plain, axis=1))
    return None if gap < 0.03 else f"it differs from plain attention by {gap:.0%}"


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, dtype: DTypeLike, kernel: Kernel | None, rngs: nnx.Rngs) -> None:
        self.query = Dense(config.width, config.width, dtype, rngs)
        self.key = Dense(config.width, config.width, dtype, rngs)
        self.value = Dense(config.width, config.width, dtype, rngs)
        self.out = Dense(config.width, config.width, dtype, rngs)
        self.config = config
        self.dtype = dtype
        self.kernel = kernel

    def __call__(
        self,
        x: Float[Array, "rows queries width"],
        context: Float[Array, "rows length width"],
        positions: Int[Array, "rows queries"] | None,
        sequence_ids: Int[Array, "rows length"],
        noise: Noise | None,
    ) -> Float[Array, "rows queries width"]:
        """`x` is `context` at `positions`, or all of it."""
        config = self.config
        projected = self.query(x), self.key(context), self.value(context)
        query, key, value = (
            projection.reshape(*projection.shape[:2], config.heads, -1) for projection in projected
        )
        attended = attend(
            query,
            key,
            value,
            sequence_ids,
            positions,
            causal=config.causal,
            dtype=self.dtype,
            kernel=self.kernel,
            rate=config.attention_dropout,
            noise=noise,
        )
        return self.out(attended.reshape(x.shape))
