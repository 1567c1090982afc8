"""One training step and one scoring step, as pure functions of sharded arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from bertjax.batch import Batch, Inputs
from bertjax.training.job import Job, Measures
from bertjax.training.sharding import Layout
from bertjax.weights import Weights, with_weights

Scalars = dict[str, Array]
_GPU_OPTIONS = {"xla_gpu_dot_merger_threshold_mb": 0}
"""XLA would join the products for keys and values, and then spend more on parting them."""


class State(NamedTuple):
    weights: Weights
    optimizer: optax.OptState


@dataclass(frozen=True, eq=False)
class Program:
    """A network and a job on a layout. Each device takes its rows in that many `microbatches`.

    Beside the trained weights, its functions take `frozen` ones, such as a teacher's. The network holds both
    kinds, but those get no gradient, have no optimizer state, and are not part of the `State` that is saved.
    """

    network: Any
    job: Job
    layout: Layout
    microbatches: int = 1
    dropout: bool = True

    def gradients(
        self, weights: Weights, frozen: Weights, batch: Batch, seed: Array, step: Array
    ) -> tuple[Scalars, Weights]:
        """Each head's mean loss and their weighted sum, and the gradient of that.

        Means are over the whole step's targets, so neither devices nor microbatches change them.
        """
        counts = {head: jnp.maximum(jnp.sum(targets.weights), 1) for head, targets in batch.targets.items()}
        rows = batch, jnp.arange(_row_count(batch))
        if self.job.whole_batch:

            def whole_loss(weights: Weights) -> tuple[Array, Scalars]:
                return self._losses(*self._combined(weights | frozen, rows, (seed, step)), counts)

            return jax.grad(whole_loss, has_aux=True)(weights)[::-1]

        def microbatch(held: Weights, rows: Any, counts: Scalars, moment: Any) -> tuple[Scalars, Weights]:
            def loss(trained: Weights) -> tuple[Array, Scalars]:
                return self._losses(self._measure(held | trained, rows, moment), rows[0], counts)

            return jax.grad(loss, has_aux=True)({name: held[name] for name in weights})[::-1]

        summed = _summed_over(self.microbatches, microbatch)
        return self.layout.sum_over_devices(
            summed, weights | frozen, rows, counts, (seed, step), gradients=weights.keys()
        )

    def train(
        self,
        optimizer: optax.GradientTransformation,
        state: State,
        frozen: Weights,
        batch: Batch,
        seed: Array,
        step: Array,
    ) -> tuple[State, Scalars]:
        losses, gradients = self.gradients(state.weights, frozen, batch, seed, step)
        updates, optimizer_state = optimizer.update(gradients, state.optimizer, state.weights)
        weights: Any = optax.apply_updates(state.weights, updates)
        scalars = losses | {"gradient_norm": optax.tree.norm(gradients), "tokens": _tokens(batch)}
        return State(weights, optimizer_state), scalars

    def trace(
        self, optimizer: optax.GradientTransformation, state: State, frozen: Weights, batch: Batch
    ) -> Any:
        """`train`, ready to lower. It reuses the memory of its state. The arguments may be abstract."""
        return jax.jit(
            partial(self.train, optimizer),
            donate_argnums=0,
            compiler_options=_GPU_OPTIONS if jax.default_backend() == "gpu" else None,
            out_shardings=(self.layout.shardings(state), self.layout.replicated),
        ).trace(state, frozen, batch, np.uint32(0), np.uint32(0))

    def score(self, weights: Weights, batch: Batch) -> Scalars:
        """Each metric's (sum, count) over the batch's targets."""
        if self.job.whole_batch:
            return _tallies(*self._combined(weights, (batch, None), None))

        def microbatch(weights: Weights, batch: Batch) -> Scalars:
            return _tallies(self._measure(weights, (batch, None), None), batch)

        return self.layout.sum_over_devices(_summed_over(self.microbatches, microbatch), weights, batch)

    def _measure(self, weights: Weights, rows: tuple[Batch, Any], moment: Any) -> Measures:
        """`rows` come with their numbers. `moment` is the seed and the step, or None in scoring."""
        batch, numbers = rows
        randomness = (moment[0], moment[1], numbers) if moment and self.dropout else None
        return self.job.measure(with_weights(self.network, weights), batch, randomness)

    def _combined(self, weights: Weights, rows: tuple[Batch, Any], moment: Any) -> tuple[Measures, Batch]:
        """Over all devices and microbatches, without the empty rows that only fill those up."""
        measures = self.layout.map_rows(_joined_over(self.microbatches, self._measure), weights, rows, moment)
        measures, batch = jax.tree.map(lambda array: array[: self.job.rows], (measures, rows[0]))
        return self.job.combine(with_weights(self.network, weights), measures, batch), batch

    def _losses(self, measures: Measures, batch: Batch, counts: Scalars) -> tuple[Array, Scalars]:
        means = {head: _weighted_sum(measures[head]["loss"], batch, head) / counts[head] for head in counts}
        total: Any = sum(self.job.loss_weight(head) * mean for head, mean in means.items())
        return total, {"loss": total} | {f"{head}_loss": mean for head, mean in means.items()}


def _row_count(tree: Any) -> int:
    return len(jax.tree.leaves(tree)[0])


def _weighted_sum(values: Array, batch: Batch, head: str) -> Array:
    return jnp.sum(values * batch.targets[head].weights)


def _tallies(measures: Measures, batch: Batch) -> Scalars:
    return {
        f"{head}_{name}": jnp.stack(
            [_weighted_sum(values, batch, head), jnp.sum(batch.targets[head].weights)]
        )
        for head, metrics in measures.items()
        for name, values in metrics.items()
    }


def _tokens(batch: Batch) -> Array:
    """For a user's own kind of input, each target counts as one."""
    if isinstance(batch.inputs, Inputs):
        return jnp.count_nonzero(batch.inputs.sequence_ids)
    return jnp.count_nonzero(next(iter(batch.targets.values())).weights)


def _divided(rows: Any, parts: int) -> Any:
    """[parts, rows, ...], filled up with zeros."""

    def divide(x: Array) -> Array:
        filled = jnp.pad(x, [(0, -len(x) % parts)] + [(0, 0)] * (x.ndim - 1))
        return filled.reshape(parts, -1, *x.shape[1:])

    return jax.tree.map(divide, rows)


def _summed_over(microbatches: int, function: Callable[..., Any]) -> Callable[..., Any]:
    """The sum of `function(weights, rows, ...)` over equal parts of the rows."""
    if microbatches == 1:
        return function
    # Traced once, for its shapes and for the loop.
    function = jax.jit(function)

    def summed(weights: Weights, rows: Any, *rest: Any) -> Any:
        def add(total: Any, part: Any) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, total, function(weights, part, *rest)), None

        parts = _divided(rows, microbatches)
        like = jax.eval_shape(function, weights, jax.tree.map(lambda x: x[0], parts), *rest)
        return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, like), parts)[0]

    return summed


def _joined_over(microbatches: int, function: Callable[..., Any]) -> Callable[..., Any]:
    """The rows of `function(weights, rows, ...)`, a part at a time.

    The backward pass runs each part again, so only one part's activations are held (Gao et al. 2021).
    """
    if microbatches == 1:
        return function

    def joined(weights: Weights, rows: Any, *rest: Any) -> Any:
        one_part = jax.checkpoint(lambda part: function(weights, part, *rest))
        outputs = jax.lax.map(one_part, _divided(rows, microbatches))
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: _row_count(rows)], outputs)

    return joined
