"""The small parts that the encoder and the heads share."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from bertjax.model.matmul import matmul


def initial_matrix(rows: int, columns: int, rngs: nnx.Rngs) -> nnx.Param:
    return nnx.Param(jax.nn.initializers.truncated_normal(0.02)(rngs.params(), (rows, columns), jnp.float32))


def gather(x: Float[Array, "rows length ..."], columns: Int[Array, "rows slots"]) -> Array:
    return jax.vmap(lambda row, each: row[each])(x, columns)


class Dense(nnx.Module):
    def __init__(self, inputs: int, outputs: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.kernel = initial_matrix(inputs, outputs, rngs)
        self.bias = nnx.Param(jnp.zeros(outputs))
        self.dtype = dtype

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        y = matmul(x.reshape(-1, x.shape[-1]), self.kernel[...], self.dtype, self.bias[...])
        return y.reshape(*x.shape[:-1], -1)


class LayerNorm(nnx.Module):
    def __init__(self, width: int, epsilon: float) -> None:
        self.scale = nnx.Param(jnp.ones(width))
        self.bias = nnx.Param(jnp.zeros(width))
        self.epsilon = epsilon

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        centred = x - x.mean(-1, keepdims=True)
        variance = jnp.square(centred).mean(-1, keepdims=True)
        return centred * jax.lax.rsqrt(variance + self.epsilon) * self.scale[...] + self.bias[...]
