"""Matrix products in float32 or bfloat16. Arguments, results and gradients are float32 either way."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike


def matmul(a: Array, b: Array, dtype: DTypeLike, bias: Array | None = None, *, flip_b: bool = False) -> Array:
    """`a @ b + bias`, or `a @ b.mT + bias` with `flip_b`. Both have the same leading axes."""
    if dtype == jnp.float32:
        # By default accelerators round float32 operands.
        product = jnp.matmul(a, b.mT if flip_b else b, precision=lax.Precision.HIGHEST)
        return product if bias is None else product + bias
    return _bfloat16_matmul(a, b, bias, flip_b)


def _product(a: Array, b: Array, *, flip_a: bool = False, flip_b: bool = False) -> Array:
    leading = tuple(range(a.ndim - 2))

    def dot(a: Array, flip_a: bool, result: DTypeLike) -> Array:
        contracted = ((a.ndim - 1 - flip_a,), (b.ndim - 2 + flip_b,))
        return lax.dot_general(a, b, (contracted, (leading, leading)), preferred_element_type=result)

    # XLA's bfloat16 kernels for CPUs need a float32 result and an untransposed left operand. Otherwise
    # it falls back to float32 at half the speed. The barrier stops it folding the transpose into the dot.
    return lax.platform_dependent(
        cpu=lambda: dot(lax.optimization_barrier(a.mT) if flip_a else a, False, jnp.float32),
        default=lambda: dot(a, flip_a, jnp.bfloat16).astype(jnp.float32),
    )


def _transposed_product(a: Array, b: Array) -> Array:
    """`a.mT @ b`, by the way that transposes fewer elements."""
    if a.shape[-2] * a.shape[-1] <= (b.shape[-2] + a.shape[-1]) * b.shape[-1]:
        return _product(a, b, flip_a=True)
    return _product(b, a, flip_a=True).mT


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def _bfloat16_matmul(a: Array, b: Array, bias: Array | None, flip_b: bool) -> Array:
    return _forward(a, b, bias, flip_b)[0]


Saved = tuple[Array, Array, Array | None]


def _forward(a: Array, b: Array, bias: Array | None, flip_b: bool) -> tuple[Array, Saved]:
    a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
    product = _product(a, b, flip_b=flip_b)
    return product if bias is None else product + bias, (a, b, bias)


def _backward(flip_b: bool, saved: Saved, gradient: Array) -> Saved:
    a, b, bias = saved
    # Without the barrier, XLA computes the incoming gradient anew inside each of its three readers.
    gradient = lax.optimization_barrier(gradient.astype(jnp.bfloat16))
    return (
        _product(gradient, b, flip_b=not flip_b),
        _transposed_product(gradient, a) if flip_b else _transposed_product(a, gradient),
        None if bias is None else _product(jnp.ones((1, len(gradient)), jnp.bfloat16), gradient)[0],
    )


_bfloat16_matmul.defvjp(_forward, _backward)
