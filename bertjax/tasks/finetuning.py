"""A labelled task's examples, as the loop takes them."""

from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from bertjax.batch import Batch
from bertjax.data.batching import Epochs
from bertjax.data.units import Unit, lay_out
from bertjax.errors import require
from bertjax.model.dropout import Noise
from bertjax.model.heads import Network
from bertjax.tasks.base import LabelledTask
from bertjax.tasks.catalog import TASKS
from bertjax.training.task import Measures, Randomness


@dataclass(frozen=True, eq=False)
class Finetuning:
    task: LabelledTask
    units: list[Unit]
    epochs: Epochs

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
            np.bincount(np.frombuffer(b"".join(each.token_ids for each in self.units), "i"))
        )

    @property
    def rows(self) -> int:
        return self.epochs.shape.rows

    def batch(self, step: int, rows: np.ndarray) -> Batch:
        inputs, targets = lay_out(self.units, self.epochs.placement(step))
        if self.tokens is not None:
            inputs = inputs._replace(
                token_ids=np.searchsorted(self.tokens, inputs.token_ids).astype(np.int32)
            )
        return Batch(inputs, {self.task.head: targets}).only(rows)

    def sample_losses(self, network: Network) -> list[float]:
        """A few on made-up logits, by which a run can tell a user's loss from another of the same name."""
        inputs, targets = jax.tree.map(jnp.asarray, lay_out(self.units, self.epochs.placement(0)))
        like = nnx.eval_shape(lambda each: self.task.forward(each, inputs, targets.positions), network)
        logits = np.random.default_rng(0).standard_normal(like.shape, np.float32)
        losses = np.asarray(self.task.loss(jnp.asarray(logits), inputs, targets))
        require(
            losses.shape == targets.weights.shape,
            f"the loss of {self.task.config.name} must give one for each target, not their mean.",
        )
        return losses[np.asarray(targets.weights) > 0][:8].tolist()

    def measure(self, network: Network, batch: Batch, randomness: Randomness | None) -> Measures:
        ((head, targets),) = batch.targets.items()
        noise = None if randomness is None else Noise.for_step(*randomness)
        logits = self.task.forward(network, batch.inputs, jnp.asarray(targets.positions), noise)
        return {head: {"loss": self.task.loss(logits, batch.inputs, targets)}}
