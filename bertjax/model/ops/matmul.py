"""Matrix products in float32 or bfloat16. A result has the type of the left operand.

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


def hidden_type(dtype: DTypeLike) -> DTypeLike:
    """Of the arrays between products of that type. A CPU would only convert them back and forth."""
    return jnp.float32 if jax.default_backend() == "cpu" else dtype


def matmul(a: Array, b: Array, dtype: DTypeLike, bias: Array | None = None, *, flip_b: bool = False) -> Array:
    """`a @ b + bias`, or `a @ b.mT + bias` with `flip_b`. With a bias, both are plain matrices."""

    def plain(dtype: DTypeLike, precision: lax.Precision | None = None) -> Array:
        right = (b.mT if flip_b else b).astype(dtype)
        outputs = right.shape[-1]
        if right.ndim == 2 and outputs > 8 * _TILE and jax.default_backend() != "cpu":
            right = jnp.pad(right, [(0, 0), (0, -outputs % _TILE)])
        product = jnp.matmul(a.astype(dtype), right, precision=precision)[..., :outputs].astype(a.dtype)
        return product if bias is None else _biased(product, bias)

    if dtype == jnp.float32:
        return plain(dtype, lax.Precision.HIGHEST)  # By default accelerators round float32 operands.
    return _cpu_matmul(a, b, bias, flip_b) if jax.default_backend() == "cpu" else plain(dtype)


def lookup(table: Array, ids: Array, dtype: DTypeLike) -> Array:
    """Rows of a small table. Indexing would clamp an id that is out of range, where this gives NaN."""
    if jax.default_backend() == "cpu":
        return jnp.take(table, ids, axis=0)
    return _lookup_without_scatter(table, ids, dtype)


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _lookup_without_scatter(table: Array, ids: Array, dtype: DTypeLike) -> Array:
    return jnp.take(table, ids, axis=0)


@_lookup_without_scatter.defjvp
def _lookup_jvp(
    dtype: DTypeLike, values: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    # Its gradient is then a product. A scatter of every token into a few rows would take them in turn.
    table, ids = values
    one_hot = jax.nn.one_hot(ids, len(table), dtype=dtype)
    return _lookup_without_scatter(table, ids, dtype), matmul(one_hot, tangents[0], dtype).astype(table.dtype)


def _biased(x: Array, bias: Array) -> Array:
    return x + bias if x.dtype == bias.dtype else _add_rounded(x, bias)


@jax.custom_jvp
def _add_rounded(x: Array, bias: Array) -> Array:
    """In x's type, so that the product before it can take it in."""
    return x + bias.astype(x.dtype)


@_add_rounded.defjvp
def _add_rounded_jvp(values: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # The bias's gradient is a sum over every token, which bfloat16 could not hold.
    dx, dbias = tangents
    return _add_rounded(*values), dx + jnp.broadcast_to(dbias, dx.shape).astype(dx.dtype)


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
