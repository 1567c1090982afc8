"""What the loop needs to know about what it trains."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from bertjax.batch import Batch, Targets
from bertjax.errors import require

Measures = dict[str, dict[str, Float[Array, "rows slots ..."]]]
"""For each name among a batch's targets: its "loss", and any other metric, at each target."""
Randomness = tuple[Int[Array, ""], Int[Array, ""], Int[Array, " rows"]]
"""The seed, the step and each row's number within the step: all that dropout may depend on."""
_SAMPLED_LOSSES = 8


class Job(ABC):
    rows: int
    """In a step."""

    @property
    def whole_batch(self) -> bool:
        """Whether its measures go through `combine`."""
        return False

    @abstractmethod
    def batch(self, step: int, rows: np.ndarray) -> Batch:
        """Some of the rows to train on after `step` steps. They are numbered from 0 in each step."""

    @abstractmethod
    def measure(self, network: Any, batch: Batch, randomness: Randomness | None) -> Measures:
        """Runs the network on some of a step's rows, with dropout if given `randomness`."""

    def combine(self, network: Any, measures: Measures, batch: Batch) -> Measures:
        """The losses, from what `measure` gave for all the step's rows. One row's may depend on others."""
        return measures

    def loss_weight(self, head: str) -> float:
        return 1.0


def sample_losses(
    name: str, loss: Callable[[Array, Targets], Array], logits_shape: tuple[int, ...], targets: Targets
) -> list[float]:
    """A few on made-up logits, by which a run can tell a user's loss from another of the same name."""
    logits = np.random.default_rng(0).standard_normal(logits_shape, np.float32)
    losses = np.asarray(loss(jnp.asarray(logits), jax.tree.map(jnp.asarray, targets)))
    require(
        losses.shape == np.shape(targets.weights),
        f"the loss of {name} must give one for each target, not their mean: the shape "
        f"{np.shape(targets.weights)}, and not {losses.shape}.",
    )
    return losses[np.asarray(targets.weights) > 0][:_SAMPLED_LOSSES].tolist()
