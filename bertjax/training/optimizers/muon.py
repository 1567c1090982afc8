"""Muon (Jordan et al. 2024): momentum, with each matrix's singular values brought near to 1.

optax's takes one matrix at a time, on every device. This one stacks those of a shape, and shares them out.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

Stack = Float[Array, "matrices rows columns"]
ShareOut = Callable[[Callable[[Stack], Stack], Stack], Stack]
"""Applies a function to a stack, dividing the work among devices."""
_MOMENTUM = 0.95
_QUINTIC = 3.4445, -4.775, 2.0315
_ITERATIONS = 5


def orthogonalised(stack: Stack, dtype: DTypeLike) -> Stack:
    """By Newton-Schulz iteration, which is cheapest if there are no more rows than columns."""

    def product(spec: str, a: Array, b: Array) -> Array:
        precision = "highest" if dtype == jnp.float32 else None
        return jnp.einsum(
            spec, a.astype(dtype), b.astype(dtype), precision=precision, preferred_element_type=jnp.float32
        )

    x, (a, b, c) = stack / (jnp.linalg.norm(stack, axis=(1, 2), keepdims=True) + 1e-12), _QUINTIC
    for _ in range(_ITERATIONS):
        gram = product("nij,nkj->nik", x, x)
        x = a * x + product("nij,njk->nik", b * gram + c * product("nij,njk->nik", gram, gram), x)
    return x


def scale_by_muon(dtype: DTypeLike, share_out: ShareOut) -> optax.GradientTransformation:
    def update(momenta: Any, _: Any) -> Any:
        matrices, structure = jax.tree.flatten(momenta)
        by_shape = defaultdict(list)
        for number, matrix in enumerate(matrices):
            by_shape[matrix.shape].append(number)
        for numbers in by_shape.values():
            stack = share_out(partial(orthogonalised, dtype=dtype), jnp.stack([matrices[n] for n in numbers]))
            for number, matrix in zip(numbers, stack, strict=True):
                matrices[number] = matrix
        return jax.tree.unflatten(structure, matrices)

    return optax.chain(optax.trace(_MOMENTUM, nesterov=True), optax.stateless(update))
