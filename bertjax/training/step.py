"""One training step and one scoring step, as pure functions of sharded arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from bertjax.batch import Batch, Inputs
from bertjax.training.sharding import Layout
from bertjax.training.task import Measures, Randomness
from bertjax.weights import Weights, with_weights

Measure = Callable[[Any, Batch, Randomness | None], Measures]
Scalars = dict[str, Array]


class State(NamedTuple):
    weights: Weights
    optimizer: optax.OptState


def _weighted_sum(values: Array, batch: Batch, head: str) -> Array:
    return jnp.sum(values * batch.targets[head].weights)


@dataclass(frozen=True, eq=False)
class Program:
    """A network and its losses on a layout. Each device takes its rows in `passes` parts."""

    network: nnx.Module
    measure: Measure
    layout: Layout
    passes: int = 1

    def gradients(self, weights: Weights, batch: Batch, seed: Array, step: Array) -> tuple[Scalars, Weights]:
        """Each head's mean loss, and the gradient of their sum.

        Means are over the whole step's targets, so neither devices nor passes change them.
        """

        def loss(weights: Weights, rows: Any, counts: Scalars, seed: Array, step: Array) -> Any:
            batch, numbers = rows
            measures = self.measure(with_weights(self.network, weights), batch, (seed, step, numbers))
            shares = {
                f"{head}_loss": _weighted_sum(measures[head]["loss"], batch, head) / count
                for head, count in counts.items()
            }
            return sum(shares.values()), shares

        def one_pass(*arguments: Any) -> tuple[Scalars, Weights]:
            return jax.grad(loss, has_aux=True)(*arguments)[::-1]

        counts = {head: jnp.maximum(jnp.sum(each.weights), 1) for head, each in batch.targets.items()}
        rows = batch, jnp.arange(len(jax.tree.leaves(batch)[0]))
        return self.layout.sum_over_devices(
            self._in_passes(one_pass), weights, rows, counts, seed, step, gradients=True
        )

    def train(
        self, optimizer: optax.GradientTransformation, state: State, batch: Batch, seed: Array, step: Array
    ) -> tuple[State, Scalars]:
        losses, gradients = self.gradients(state.weights, batch, seed, step)
        updates, optimizer_state = optimizer.update(gradients, state.optimizer, state.weights)
        weights: Any = optax.apply_updates(state.weights, updates)
        # For a user's own kind of input, each target counts as a token.
        real = (
            batch.inputs.sequence_ids
            if isinstance(batch.inputs, Inputs)
            else next(iter(batch.targets.values())).weights
        )
        tokens = jnp.count_nonzero(real)
        scalars = losses | {"gradient_norm": optax.tree.norm(gradients), "tokens": tokens}
        return State(weights, optimizer_state), scalars

    def trace(self, optimizer: optax.GradientTransformation, state: State, batch: Batch) -> Any:
        """`train`, ready to lower. It reuses the memory of its state. The arguments may be abstract."""
        return jax.jit(
            partial(self.train, optimizer),
            donate_argnums=0,
            out_shardings=(self.layout.shardings(state), self.layout.replicated),
        ).trace(state, batch, np.uint32(0), np.uint32(0))

    def score(self, weights: Weights, batch: Batch) -> Scalars:
        """Each metric's (sum, count) over the batch's targets."""

        def one_pass(weights: Weights, batch: Batch) -> Scalars:
            return {
                f"{head}_{name}": jnp.stack(
                    [_weighted_sum(values, batch, head), jnp.sum(batch.targets[head].weights)]
                )
                for head, metrics in self.measure(with_weights(self.network, weights), batch, None).items()
                for name, values in metrics.items()
            }

        return self.layout.sum_over_devices(self._in_passes(one_pass), weights, batch, gradients=False)

    def _in_passes(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The sum of `function(weights, rows, ...)` over equal parts of the rows, filled up with zeros."""
        if self.passes == 1:
            return function
        # Traced once, for its shapes and for the loop.
        function = jax.jit(function)

        def divide(x: Array) -> Array:
            filled = jnp.pad(x, [(0, -len(x) % self.passes)] + [(0, 0)] * (x.ndim - 1))
            return filled.reshape(self.passes, -1, *x.shape[1:])

        def summed(weights: Weights, rows: Any, *rest: Any) -> Any:
            def add(total: Any, part: Any) -> tuple[Any, None]:
                return jax.tree.map(jnp.add, total, function(weights, part, *rest)), None

            parts = jax.tree.map(divide, rows)
            like = jax.eval_shape(function, weights, jax.tree.map(lambda x: x[0], parts), *rest)
            return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, like), parts)[0]

        return summed
