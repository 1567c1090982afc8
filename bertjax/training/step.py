"""One training step and one scoring step, as pure functions of sharded arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from bertjax.batch import Batch
from bertjax.training.task import Measures, Randomness
from bertjax.weights import Weights, with_weights

Measure = Callable[[Any, Batch, Randomness | None], Measures]
Scalars = dict[str, Array]


class State(NamedTuple):
    weights: Weights
    optimizer: optax.OptState


def _weighted_sum(values: Array, batch: Batch, head: str) -> Array:
    return jnp.sum(values * batch.targets[head].weights)


def losses_and_gradients(
    network: nnx.Module, measure: Measure, weights: Weights, passes: Batch, seed: Array, step: Array
) -> tuple[Scalars, Weights]:
    """Each head's mean loss, and the gradient of their sum.

    Means are over the whole step's targets, so neither devices nor passes change them.
    """
    counts = {head: jnp.maximum(jnp.sum(each.weights), 1) for head, each in passes.targets.items()}

    def loss(weights: Weights, batch: Batch, rows: Array) -> tuple[Array, Scalars]:
        measures = measure(with_weights(network, weights), batch, (seed, step, rows))
        shares = {
            f"{head}_loss": _weighted_sum(measures[head]["loss"], batch, head) / count
            for head, count in counts.items()
        }
        return jnp.asarray(sum(shares.values())), shares

    def one_pass(part: tuple[Batch, Array]) -> tuple[Scalars, Weights]:
        return jax.grad(loss, has_aux=True)(weights, *part)[::-1]

    number, rows = jnp.shape(passes.inputs.token_ids)[:2]
    parts = passes, jnp.arange(number * rows).reshape(number, rows)
    if number == 1:
        return one_pass(jax.tree.map(lambda each: each[0], parts))
    zeros = jax.tree.map(jnp.zeros_like, ({f"{head}_loss": count for head, count in counts.items()}, weights))
    return jax.lax.scan(
        lambda total, part: (jax.tree.map(jnp.add, total, one_pass(part)), None), zeros, parts
    )[0]


def train_step(
    network: nnx.Module,
    measure: Measure,
    optimizer: optax.GradientTransformation,
    state: State,
    passes: Batch,
    seed: Array,
    step: Array,
) -> tuple[State, Scalars]:
    losses, gradients = losses_and_gradients(network, measure, state.weights, passes, seed, step)
    updates, optimizer_state = optimizer.update(gradients, state.optimizer, state.weights)
    weights: Any = optax.apply_updates(state.weights, updates)
    return State(weights, optimizer_state), losses | {"gradient_norm": optax.tree.norm(gradients)}


def score_step(network: nnx.Module, measure: Measure, weights: Weights, passes: Batch) -> dict[str, Array]:
    """Each metric's (sum, count) over the batch's targets."""

    def one_pass(batch: Batch) -> dict[str, Array]:
        return {
            f"{head}_{name}": jnp.stack(
                [_weighted_sum(values, batch, head), jnp.sum(batch.targets[head].weights)]
            )
            for head, metrics in measure(with_weights(network, weights), batch, None).items()
            for name, values in metrics.items()
        }

    return jax.tree.map(lambda each: each.sum(0), jax.lax.map(one_pass, passes))
