"""Whole numbers rounded up, mostly so that arrays have few shapes."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np


def divide_up[Whole: (int, "np.ndarray")](value: Whole, divisor: int) -> Whole:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return divide_up(value, multiple) * multiple


def next_power(value: int, base: int) -> int:
    """The smallest power of `base` that is at least `value`."""
    power = 1
    while power < value:
        power *= base
    return power
