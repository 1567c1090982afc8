"""Matrix products in float32 or bfloat16. Arguments, results and gradients are float32 either way.

On a CPU, XLA uses bfloat16 instructions only for a float32 result and operands that lie in memory as
written, the left one untransposed. Anything else runs in float32 at half the speed, and that includes
the weight gradients that autodiff writes. So the backward pass is spelled out here.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

_TILE = 128
"""Accelerators' fast products need a multiple of this, which a vocabulary such as 30,522 is not."""


def matmul(a: Array, b: Array, dtype: DTypeLike, bias: Array | None = None, *, flip_b: bool = False) -> Array:
    """`a @ b + bias`, or `a @ b.mT + bias` with `flip_b`. With a bias, both are plain matrices."""

    def plain(dtype: DTypeLike, precision: lax.Precision | None = None) -> Array:
        right = (b.mT if flip_b else b).astype(dtype)
        outputs = right.shape[-1]
        if right.ndim == 2 and outputs > 8 * _TILE and jax.default_backend() != "cpu":
            right = jnp.pad(right, [(0, 0), (0, -outputs % _TILE)])
        product = jnp.matmul(a.astype(dtype), right, precision=precision)[..., :outputs].astype(jnp.float32)
        return product if bias is None else product + bias

    if dtype == jnp.float32:
        return plain(dtype, lax.Precision.HIGHEST)  # By default accelerators round float32 operands.
    return _cpu_matmul(a, b, bias, flip_b) if jax.default_backend() == "cpu" else plain(dtype)


def _laid_out(x: Array) -> Array:
    """`x` as bfloat16 in row-major memory. XLA can choose no other layout for a vector."""
    return lax.optimization_barrier(x.astype(jnp.bfloat16).ravel()).reshape(x.shape)


def _product(a: Array, b: Array, flip_b: bool = False) -> Array:
    leading = tuple(range(a.ndim - 2))
    contracted = (a.ndim - 1,), (b.ndim - 2 + flip_b,)
    return lax.dot_general(a, b, (contracted, (leading, leading)), preferred_element_type=jnp.float32)


def _transposed_product(a: Array, b: Array) -> Array:
    """`a.mT @ b`, by the way that transposes fewer elements."""
    if a.shape[-2] * a.shape[-1] <= (b.shape[-2] + a.shape[-1]) * b.shape[-1]:
        return _product(_laid_out(a.mT), b)
    # Rounding to bfloat16, as accelerators do, keeps XLA from folding the transpose back into the product.
    return lax.reduce_precision(_product(_laid_out(b.mT), a), exponent_bits=8, mantissa_bits=7).mT


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def _cpu_matmul(a: Array, b: Array, bias: Array | None, flip_b: bool) -> Array:
    return _forward(a, b, bias, flip_b)[0]


Operands = tuple[Array, Array, Array | None]


def _forward(a: Array, b: Array, bias: Array | None, flip_b: bool) -> tuple[Array, Operands]:
    a, b = _laid_out(a), _laid_out(b)
    product = _product(a, b, flip_b)
    return product if bias is None else product + bias, (a, b, bias)


def _backward(flip_b: bool, operands: Operands, gradient: Array) -> Operands:
    a, b, bias = operands
    gradient = _laid_out(gradient)
    return (
        _product(gradient, b, not flip_b),
        _transposed_product(gradient, a) if flip_b else _transposed_product(a, gradient),
        # A product sums columns far faster than a reduction does. With one row it would not be a matrix.
        None if bias is None else _product(_laid_out(jnp.ones((2, len(gradient)))), gradient)[0],
    )


_cpu_matmul.defvjp(_forward, _backward)
