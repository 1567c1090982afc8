"""Multi-head self-attention within the sequences of packed rows."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int

from bertjax.config import ModelConfig
from bertjax.model.dropout import Noise, dropout
from bertjax.model.layers import Dense, same_sequence
from bertjax.model.matmul import matmul


def visibility(
    sequence_ids: Int[Array, "rows length"], columns: Int[Array, "rows queries"], causal: bool
) -> Bool[Array, "rows queries length"]:
    """What each query may see. Padding sees padding, so that no softmax is over nothing."""
    visible = same_sequence(sequence_ids, columns)
    return visible & (jnp.arange(sequence_ids.shape[1]) <= columns[:, :, None]) if causal else visible


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.query = Dense(config.width, config.width, dtype, rngs)
        self.key = Dense(config.width, config.width, dtype, rngs)
        self.value = Dense(config.width, config.width, dtype, rngs)
        self.out = Dense(config.width, config.width, dtype, rngs)
        self.config = config
        self.dtype = dtype

    def __call__(
        self,
        x: Float[Array, "rows queries width"],
        context: Float[Array, "rows length width"],
        columns: Int[Array, "rows queries"],
        sequence_ids: Int[Array, "rows length"],
        noise: Noise | None,
    ) -> Float[Array, "rows queries width"]:
        """`x` is `context` at `columns`."""
        heads = self.config.heads

        def by_head(y: Array) -> Float[Array, "rows heads tokens depth"]:
            return y.reshape(*y.shape[:2], heads, -1).swapaxes(1, 2)

        query, key, value = by_head(self.query(x)), by_head(self.key(context)), by_head(self.value(context))
        scores = matmul(query * query.shape[-1] ** -0.5, key, self.dtype, flip_b=True)
        visible = visibility(sequence_ids, columns, self.config.causal)
        weights = jax.nn.softmax(jnp.where(visible[:, None], scores, -jnp.inf))
        vectors = columns[:, None, :] * heads + jnp.arange(heads)[:, None]
        weights = dropout(weights, self.config.attention_dropout, noise, vectors)
        return self.out(matmul(weights, value, self.dtype).swapaxes(1, 2).reshape(x.shape))
