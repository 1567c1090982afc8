"""A labelled task's examples, as the loop takes them."""

from dataclasses import dataclass

from bertjax.batch import Batch
from bertjax.data.batching import Epochs
from bertjax.data.units import Unit, lay_out
from bertjax.model.dropout import Noise
from bertjax.model.heads import Network
from bertjax.tasks.base import LabelledTask
from bertjax.training.task import Measures, Randomness


@dataclass(frozen=True, eq=False)
class Finetuning:
    task: LabelledTask
    units: list[Unit]
    epochs: Epochs

    def batch(self, step: int) -> Batch:
        inputs, targets = lay_out(self.units, self.epochs.placement(step))
        return Batch(inputs, {self.task.head: targets})

    def measure(self, network: Network, batch: Batch, randomness: Randomness | None) -> Measures:
        ((head, targets),) = batch.targets.items()
        noise = None if randomness is None else Noise.for_step(*randomness)
        logits = network(batch.inputs, {head: targets.positions}, noise)[head]
        return {head: {"loss": self.task.loss(logits, batch.inputs, targets)}}
