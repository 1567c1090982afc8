"""The small parts that the encoder and the heads share."""

import math
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int

from bertjax.model.ops.bits import hash32
from bertjax.model.ops.matmul import matmul
from bertjax.weights import NarrowingKernel, Transposed


def initial_matrix(rows: int, columns: int, rngs: nnx.Rngs, deviation: float = 0.02) -> nnx.Param:
    """Normal, cut off at two deviations."""
    return nnx.Param(_truncated_normal(rngs.params(), (rows, columns), deviation))


@partial(jax.jit, static_argnums=(1, 2, 3))
def _truncated_normal(key: Array, shape: tuple[int, int], deviation: float, transpose: bool = False) -> Array:
    # For `base` on a CPU, compiling included, jax.random.truncated_normal takes 1.4 s and this 0.6 s.
    first, second = jax.random.key_data(key)[-2:]
    bits = hash32(hash32(first, jnp.arange(math.prod(shape), dtype=jnp.uint32)), second)
    signed_uniform = ((bits >> 9) + 0.5) * 2.0**-22 - 1
    values = deviation * math.sqrt(2) * jax.lax.erf_inv(math.erf(math.sqrt(2)) * signed_uniform)
    return values.reshape(shape).T if transpose else values.reshape(shape)


def by_name(rngs: nnx.Rngs) -> Callable[[str], nnx.Rngs]:
    """A generator for each part, so that it starts alike in models whose other parts differ."""
    key = rngs.params()
    return lambda name: nnx.Rngs(jax.random.fold_in(key, np.uint32(zlib.crc32(name.encode()))))


def initial_vector(size: int, value: float) -> nnx.Param:
    # From NumPy, because jnp.full compiles once for each size.
    return nnx.Param(jax.device_put(np.full(size, value, np.float32)))


def gather(x: Float[Array, "rows length ..."], positions: Int[Array, "rows slots"]) -> Array:
    return jax.vmap(lambda row, wanted: row[wanted])(x, positions)


def same_sequence(sequence_ids: Int[Array, "rows length"], positions: Int[Array, "rows slots"]) -> Array:
    """[rows, slots, length]: which tokens share a sequence with the one at each position."""
    return gather(sequence_ids, positions)[:, :, None] == sequence_ids[:, None, :]


def visibility(
    sequence_ids: Int[Array, "rows length"],
    positions: Int[Array, "rows queries"],
    causal: bool,
    reach: int | None = None,
) -> Bool[Array, "rows queries length"]:
    """What each query may see. Padding sees padding, so that no softmax is over nothing."""
    visible = same_sequence(sequence_ids, positions)
    if reach is not None:
        visible &= jnp.abs(jnp.arange(sequence_ids.shape[1]) - positions[:, :, None]) <= reach
    return visible & (jnp.arange(sequence_ids.shape[1]) <= positions[:, :, None]) if causal else visible


def all_positions(sequence_ids: Int[Array, "rows length"]) -> Int[Array, "rows length"]:
    return jnp.broadcast_to(jnp.arange(sequence_ids.shape[1]), sequence_ids.shape)


def last_positions(sequence_ids: Int[Array, "rows length"], positions: Int[Array, "rows slots"]) -> Array:
    """Where the sequences at `positions` end."""
    return (same_sequence(sequence_ids, positions) * jnp.arange(sequence_ids.shape[1])).max(-1)


class Dense(nnx.Module):
    """`x @ kernel + bias`, with a `kernel` of [inputs, outputs]."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
        deviation: float = 0.02,
        bias: bool = True,
    ) -> None:
        if outputs < inputs:
            self.kernel: nnx.Param = NarrowingKernel(
                _truncated_normal(rngs.params(), (outputs, inputs), deviation, True)
            )
        else:
            self.kernel = initial_matrix(inputs, outputs, rngs, deviation)
        self.bias = initial_vector(outputs, 0) if bias else None
        self.dtype = dtype

    def __setattr__(self, name: str, value: Any) -> None:
        # A kernel's class says how it is stored, so an array or a plain weight in its place takes that on.
        plain = type(value) is nnx.Param or not isinstance(value, nnx.Variable)
        if name == "kernel" and name in vars(self) and plain and type(value) is not type(self.kernel):
            value = type(self.kernel)(jnp.asarray(value[...]))
        super().__setattr__(name, value)

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        kernel = self.kernel.get_raw_value()
        flipped = isinstance(kernel, Transposed)
        matrix = kernel.weight[...] if flipped else self.kernel[...]
        bias = None if self.bias is None else self.bias[...]
        y = matmul(x.reshape(-1, x.shape[-1]), matrix, self.dtype, bias, flip_b=flipped)
        return y.reshape(*x.shape[:-1], -1)


class LayerNorm(nnx.Module):
    def __init__(self, width: int, epsilon: float, bias: bool = True) -> None:
        self.scale = initial_vector(width, 1)
        self.bias = initial_vector(width, 0) if bias else None
        self.epsilon = epsilon

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        y = _standardised(x, self.epsilon) * self.scale[...]
        return (y if self.bias is None else y + self.bias[...]).astype(x.dtype)


def _mean(x: Array) -> Array:
    return x.mean(-1, keepdims=True)


def _standardise(x: Array, epsilon: float) -> tuple[Array, Array]:
    if x.dtype != jnp.float32:
        # Both statistics from one reading of x. What cancels is far less than x's own rounding.
        x = x.astype(jnp.float32)
        mean = _mean(x)
        factor = jax.lax.rsqrt(jnp.maximum(_mean(x * x) - mean * mean, 0) + epsilon)
        return (x - mean) * factor, factor
    centred = x - _mean(x)
    factor = jax.lax.rsqrt(_mean(centred * centred) + epsilon)
    return centred * factor, factor


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _standardised(x: Array, epsilon: float) -> Array:
    return _standardise(x, epsilon)[0]


@_standardised.defjvp
def _standardised_jvp(epsilon: float, x: tuple[Array], dx: tuple[Array]) -> tuple[Array, Array]:
    # In terms of the output alone, so the backward pass keeps one array where autodiff keeps three.
    y, factor = _standardise(x[0], epsilon)
    change = dx[0].astype(jnp.float32)
    return y, factor * (change - _mean(change) - y * _mean(y * change))
