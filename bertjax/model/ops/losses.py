"""Losses at each target."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Float, Int

OTHER, START, END = 1, 2, 4
"""Bits of a token's label for `span_loss`. An unused slot has none."""


def cross_entropy(logits: Float[Array, "*batch classes"], labels: Int[ArrayLike, "*batch"]) -> Array:
    # As one matrix, or XLA copies the logits to give them their other shape.
    flat = _cross_entropy(logits.reshape(-1, logits.shape[-1]), jnp.ravel(labels)[:, None])
    return flat.reshape(logits.shape[:-1])


@jax.custom_vjp
def _cross_entropy(logits: Array, labels: Array) -> Array:
    return _forward(logits, labels)[0]


def _forward(logits: Array, labels: Array) -> tuple[Array, tuple[Array, ...]]:
    top = logits.max(-1)
    log_total = (top + jnp.log(jnp.exp(logits - top[:, None]).sum(-1)))[:, None]
    return log_total - jnp.take_along_axis(logits, labels, -1), (logits, labels, log_total)


def _backward(saved: tuple[Array, ...], gradient: Array) -> tuple[Array, None]:
    # One pass over the logits. Autodiff would store their exponentials and scatter into a third array.
    logits, labels, log_total = saved
    return (jnp.exp(logits - log_total) - (jnp.arange(logits.shape[-1]) == labels)) * gradient, None


_cross_entropy.defvjp(_forward, _backward)


def is_likeliest(logits: Float[Array, "*batch classes"], labels: Int[ArrayLike, "*batch"]) -> Array:
    """`logits.argmax(-1) == labels`, ties included. On a CPU, argmax takes ten times as long."""
    flat, wanted = logits.reshape(-1, logits.shape[-1]), jnp.ravel(labels)[:, None]
    own = jnp.take_along_axis(flat, wanted, -1)
    beats = jnp.where(jnp.arange(flat.shape[-1]) < wanted, flat < own, flat <= own)
    return beats.all(-1).reshape(logits.shape[:-1])


def log_softmax_within(logits: Float[Array, "rows slots ..."], groups: Int[Array, "rows slots"]) -> Array:
    """Normalised over the slots of a row that share a group. Groups are numbered from 0 to `slots`."""

    def in_row(logits: Array, groups: Array) -> Array:
        count = len(groups) + 1
        shifted = logits - jax.ops.segment_max(jax.lax.stop_gradient(logits), groups, count)[groups]
        return shifted - jnp.log(jax.ops.segment_sum(jnp.exp(shifted), groups, count)[groups])

    return jax.vmap(in_row)(logits, groups)


def span_loss(
    logits: Float[Array, "rows slots 2"], labels: Int[ArrayLike, "rows slots"], sequence_ids: ArrayLike
) -> Array:
    """Of pointing at the start and the end of a span, among the tokens of its sequence."""
    bits = jnp.int32(labels)
    wanted = (bits[..., None] & jnp.array([START, END])) > 0
    log_chances = log_softmax_within(logits, (bits > 0) * sequence_ids)
    return -(log_chances * wanted).sum(-1) / jnp.maximum(wanted.sum(-1), 1)
