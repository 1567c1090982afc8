"""A labelled task's examples, as the loop takes them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from bertjax.batch import Batch, Targets
from bertjax.data.finetuning.batching import Epochs
from bertjax.data.finetuning.matches import Matches
from bertjax.data.finetuning.units import Unit, lay_out
from bertjax.model.dropout import Noise
from bertjax.model.network import Network
from bertjax.tasks.base import LabelledTask
from bertjax.tasks.catalog import TASKS
from bertjax.training.job import Job, Measures, Randomness, sample_losses


@dataclass(frozen=True, eq=False)
class Finetuning(Job):
    task: LabelledTask
    units: list[Unit]
    epochs: Epochs
    rows: int
    matches: Matches | None = None
    """If the examples are pairs of units, which the loss compares."""

    @property
    def own(self) -> bool:
        """Is it a user's task?"""
        return self.task.config.name not in TASKS

    @cached_property
    def tokens(self) -> np.ndarray | None:
        """The ids that occur, in order. Batches number tokens by their place here.

        None for a user's task, which may read or change the ids and so must get the true ones.
        """
        if self.own:
            return None
        return np.flatnonzero(
            np.bincount(np.frombuffer(b"".join(unit.token_ids for unit in self.units), "i"))
        )

    @property
    def whole_batch(self) -> bool:
        """A user's loss may set examples against each other."""
        return self.own or self.matches is not None

    def batch(self, step: int, rows: np.ndarray) -> Batch:
        placement = self.epochs.placement(step)
        inputs, targets = lay_out(self.units, placement)
        if self.matches:
            links: Any = self.matches.links(self.epochs.examples(step), placement, self.epochs.batch_size)
            targets = Targets(targets.positions, *links)
        if self.tokens is not None:
            inputs = inputs._replace(
                token_ids=np.searchsorted(self.tokens, inputs.token_ids).astype(np.int32)
            )
        return Batch(inputs, {self.task.head: targets}).only(rows)

    def sample_losses(self, network: Network) -> list[float]:
        inputs, targets = jax.tree.map(jnp.asarray, lay_out(self.units, self.epochs.placement(0)))
        like = nnx.eval_shape(lambda net: self.task.forward(net, inputs, targets.positions), network)
        name = self.task.config.name
        return sample_losses(
            name, lambda logits, _: self.task.loss(logits, inputs, targets), like.shape, targets
        )

    def measure(self, network: Network, batch: Batch, randomness: Randomness | None) -> Measures:
        head, noise = self.task.head, None if randomness is None else Noise.for_step(*randomness)
        logits = self.task.forward(network, batch.inputs, jnp.asarray(batch.targets[head].positions), noise)
        measures = {head: {"logits": logits}}
        return measures if self.whole_batch else self.combine(network, measures, batch)

    def combine(self, network: Network, measures: Measures, batch: Batch) -> Measures:
        head = self.task.head
        return {head: {"loss": self.task.loss(measures[head]["logits"], batch.inputs, batch.targets[head])}}
