"""A user's own examples and loss, as the loop takes them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array

from bertjax.batch import Batch, Targets
from bertjax.data.hashing import hash_of, shuffled
from bertjax.training.job import Job, Measures, Randomness

Loss = Callable[[Any, Any, Any], Array]
"""From the model, some inputs and their labels: each example's loss."""


def rows_of(tree: Any, rows: Any) -> Any:
    return jax.tree.map(lambda array: array[rows], tree)


@dataclass(frozen=True, eq=False)
class Arrays(Job):
    inputs: Any
    labels: Any
    """Both are trees of arrays, with a row for each example."""
    loss: Loss
    rows: int
    seed: int

    @property
    def whole_batch(self) -> bool:
        """The loss may set examples against each other."""
        return True

    def batch(self, step: int, rows: np.ndarray) -> Batch:
        count = len(jax.tree.leaves(self.inputs)[0])
        epochs, places = np.divmod(step * self.rows + rows, count)
        examples = shuffled(places, count, hash_of(self.seed, epochs))
        targets = Targets(
            np.zeros(len(rows), np.int32), rows_of(self.labels, examples), np.ones(len(rows), np.float32)
        )
        return Batch(rows_of(self.inputs, examples), {"own": targets})

    def measure(self, network: Any, batch: Batch, randomness: Randomness | None) -> Measures:
        return {}

    def combine(self, network: Any, measures: Measures, batch: Batch) -> Measures:
        return {"own": {"loss": self.loss(network, batch.inputs, batch.targets["own"].labels)}}
