"""A user's own examples and loss, as the loop takes them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import Array

from bertjax.batch import Batch, Targets
from bertjax.data.hashing import hash_of, shuffled
from bertjax.training.task import Measures, Randomness

Loss = Callable[[Any, Any, Any], Array]
"""From the model, some inputs and their labels: each example's loss."""


@dataclass(frozen=True, eq=False)
class Arrays:
    inputs: Any
    labels: np.ndarray
    loss: Loss
    rows: int
    seed: int

    def batch(self, step: int, rows: np.ndarray) -> Batch:
        epochs, places = np.divmod(step * self.rows + rows, len(self.labels))
        chosen = shuffled(places, len(self.labels), hash_of(self.seed, epochs)).astype(np.int64)
        targets = Targets(np.zeros(len(rows), np.int32), self.labels[chosen], np.ones(len(rows), np.float32))
        return Batch(self.inputs[chosen], {"own": targets})

    def measure(self, network: Any, batch: Batch, randomness: Randomness | None) -> Measures:
        return {"own": {"loss": self.loss(network, batch.inputs, batch.targets["own"].labels)}}
