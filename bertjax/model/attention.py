"""Multi-head self-attention within the sequences of packed rows."""

import jax
import jax.numpy as jnp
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
    hidden = query.dtype
    if kernel and positions is None and (noise is None or rate == 0):
        query, key, value = (array.astype(dtype) for array in (query, key, value))
        return kernel(query, key, value, sequence_ids, causal).astype(hidden)
    positions, heads = all_positions(sequence_ids) if positions is None else positions, query.shape[2]
    query *= query.shape[-1] ** -0.5
    scores = matmul(query.swapaxes(1, 2), key.swapaxes(1, 2), dtype, flip_b=True).astype(jnp.float32)
    weights = jax.nn.softmax(
        jnp.where(visibility(sequence_ids, positions, causal)[:, None], scores, -jnp.inf)
    )
    weights = dropout(weights, rate, noise, positions[:, None, :] * heads + jnp.arange(heads)[:, None])
    return matmul(weights.astype(hidden), value.swapaxes(1, 2), dtype).swapaxes(1, 2)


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
