"""Random bits from a counter hash: far cheaper to run and to compile than JAX's generator."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def hash32(key: ArrayLike, counter: ArrayLike) -> Array:
    """32 bits for each pair, broadcast: a Weyl sequence through MurmurHash3's finaliser."""
    x = jnp.uint32(key) + jnp.uint32(counter) * jnp.uint32(0x9E3779B9)
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
