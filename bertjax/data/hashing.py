"""Randomness as a pure function of counters, so that any row can be built alone, on any host, at any time."""

import numpy as np
from numpy.typing import ArrayLike


def hash_of(key: ArrayLike, counter: ArrayLike) -> np.ndarray:
    """64 bits for each pair, broadcast: the `counter`th output of SplitMix64 seeded with `key`."""
    steps = np.atleast_1d(counter).astype(np.uint64) + np.uint64(1)
    x = np.atleast_1d(key).astype(np.uint64) + steps * np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        x ^= x >> np.uint64(shift)
        x *= np.uint64(multiplier)
    return x ^ (x >> np.uint64(31))


def uniform(key: ArrayLike, counter: ArrayLike) -> np.ndarray:
    """Numbers in [0, 1)."""
    return (hash_of(key, counter) >> np.uint64(11)) * 2.0**-53


def shuffled(indices: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """Where `indices` go in the permutation of range(size) that their `keys` choose, without building it."""
    bits = max(size.bit_length(), 4)
    mask, half = np.uint64(2**bits - 1), np.uint64(bits // 2)
    round_keys = hash_of(keys, np.arange(4)[:, None])
    result = indices.astype(np.uint64)
    # Each round permutes range(2**bits). Repeating until a value is below `size` permutes range(size).
    pending = np.arange(len(result))
    while len(pending):
        x = result[pending]
        for key in round_keys[:, pending]:
            x = (x * (key >> np.uint64(32) | np.uint64(1)) + key) & mask
            x ^= x >> half
        result[pending] = x
        pending = pending[x >= size]
    return result.astype(np.int64)
