"""Training only those rows of a table that the data uses, with the result of training them all.

A row that never has a gradient gets nothing from Adam but weight decay, which has a closed form. In a small
model, updating the whole vocabulary's embeddings would take half of each fine-tuning step.
"""

from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np
from jax import Array

from bertjax.config.schema import OptimizerConfig
from bertjax.training.optimizers.chain import learning_rate
from bertjax.training.sharding import Layout
from bertjax.weights import Weights


@dataclass(frozen=True, eq=False)
class UsedRows:
    name: str
    initial: Array
    """The whole table before the first step."""
    rows: np.ndarray
    """In order. Batches must number them by their place here."""
    config: OptimizerConfig

    def narrow(self, weights: Weights) -> Weights:
        return weights | {self.name: weights[self.name][self.rows]}

    def widen(self, weights: Weights, steps: int, layout: Layout) -> Weights:
        """Whole again, as after that many steps."""
        config = self.config
        decaying_steps = 0 if self.name.startswith(config.frozen) else steps
        rates = self._rates[:decaying_steps]
        table = np.asarray(self.initial) * np.float32(np.prod(1 - rates * config.weight_decay))
        table[self.rows] = layout.collect(weights[self.name])
        return weights | {self.name: layout.place(table)}

    @cached_property
    def _rates(self) -> np.ndarray:
        """The learning rate at each step."""
        return np.asarray(jax.jit(learning_rate(self.config))(np.arange(self.config.steps)), float)
