"""What the loop needs to know about a job."""

from typing import Any, Protocol

import numpy as np
from jax import Array
from jaxtyping import Float, Int

from bertjax.batch import Batch

Measures = dict[str, dict[str, Float[Array, "rows slots"]]]
"""For each head in a batch's targets: its "loss", and any other metric, at each target."""
Randomness = tuple[Int[Array, ""], Int[Array, ""], Int[Array, " rows"]]
"""The seed, the step and each row's number within the step: all that dropout may depend on."""


class Task(Protocol):
    @property
    def rows(self) -> int:
        """In a step."""

    def batch(self, step: int, rows: np.ndarray) -> Batch:
        """Some of the rows to train on after `step` steps. They are numbered from 0 in each step."""

    def measure(self, network: Any, batch: Batch, randomness: Randomness | None) -> Measures:
        """Runs the network, with dropout if given `randomness`. The step weighs and sums the result."""
