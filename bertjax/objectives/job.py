"""Pretraining, as the loop takes it."""

from dataclasses import dataclass

import numpy as np
from flax import nnx

from bertjax.batch import Batch
from bertjax.model.dropout import Noise
from bertjax.model.network import Network
from bertjax.objectives.batches import Rows
from bertjax.objectives.catalog import is_own
from bertjax.objectives.distillation import Student, taught_loss
from bertjax.objectives.sampled_softmax import Sampler
from bertjax.training.job import Job, Measures, Randomness, sample_losses

SCORES = ("mlm_loss", "mlm_accuracy", "nsp_loss", "nsp_accuracy")
"""A result has these even if the run lacks their objective."""


@dataclass(frozen=True, eq=False)
class Pretraining(Job):
    source: Rows
    rows: int
    first_step: int = 0
    sampler: Sampler | None = None
    """For a sampled softmax in training. Scores always come from the whole vocabulary."""
    run_steps: int = 1

    @property
    def whole_batch(self) -> bool:
        return any(objective.whole_batch for objective in self.source.objectives.values())

    def loss_weight(self, head: str) -> float:
        return self.source.objectives[head].weight

    def batch(self, step: int, rows: np.ndarray) -> Batch:
        return self.source.batch((step - self.first_step) * self.rows + rows, step / self.run_steps)

    def measure(self, network: Network, batch: Batch, randomness: Randomness | None) -> Measures:
        noise = None if randomness is None else Noise.for_step(*randomness)
        sample = self.sampler.draw(*randomness[:2]) if self.sampler and randomness else None
        positions = {head: targets.positions for head, targets in batch.targets.items()}
        hidden = network.for_heads(batch.inputs, positions, noise)
        measures = {}
        for head, targets in batch.targets.items():
            objective, outputs = self.source.objectives[head], (hidden[head], network.encoder)
            if head == "mlm" and randomness and isinstance(network, Student):
                teachers = network.teacher(batch.inputs, {head: targets.positions})[head]
                measures[head] = {"loss": taught_loss(network.heads[head](*outputs, None), teachers, targets)}
            else:
                measures[head] = objective.measure(network.heads[head], *outputs, targets, sample)
        return measures

    def combine(self, network: Network, measures: Measures, batch: Batch) -> Measures:
        return measures | {
            head: objective.judge(measures[head]["logits"], batch.targets[head])
            for head, objective in self.source.objectives.items()
            if objective.whole_batch
        }

    def sample_losses(self, network: Network) -> list[float]:
        """A few of each own objective's, by which a run can tell it from another of the same name."""
        own = {
            head: objective for head, objective in self.source.objectives.items() if is_own(type(objective))
        }
        if not own:
            return []
        inputs, targets = self.source.batch(range(4))
        like = nnx.eval_shape(
            lambda net: net(inputs, {head: targets[head].positions for head in own}), network
        )
        return [
            objective.weight * loss
            for head, objective in own.items()
            for loss in sample_losses(head, objective.loss, like[head].shape, targets[head])
        ]
