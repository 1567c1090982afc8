"""The paper's optimizer, LAMB and Muon, composed in optax."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from bertjax.config.schema import OptimizerConfig
from bertjax.training.optimizers.muon import ShareOut, scale_by_muon
from bertjax.weights import Role, RoleOf, is_kernel, leaf_name

_ADAM_BESIDE_MUON = 0.4
"""Its rate as a share of Muon's."""


def learning_rate(config: OptimizerConfig) -> optax.Schedule:
    """Rises linearly from 0 over the warm-up, then falls linearly to 0 at the end of the run."""
    rise = optax.linear_schedule(0.0, config.lr, config.warmup_steps)
    fall = optax.linear_schedule(config.lr, 0.0, config.steps - config.warmup_steps)
    return optax.join_schedules([rise, fall], [config.warmup_steps])


def decayed(weights: Any) -> Any:
    # By shape, which no renaming can break: biases and LayerNorm are the only vectors.
    return jax.tree.map(lambda weight: weight.ndim > 1, weights)


def clip_by_global_norm(limit: float) -> optax.GradientTransformation:
    # optax's own divides each element, which XLA will not fuse into Adam: one more pass over memory.
    def clip(gradients: optax.Updates, _: Any) -> optax.Updates:
        return optax.tree.scale(limit / jnp.maximum(optax.tree.norm(gradients), limit), gradients)

    return optax.stateless(clip)


def _by_name(function: Callable[[str, Any], Any], tree: Any) -> Any:
    return jax.tree.map_with_path(lambda path, leaf: function(leaf_name(path), leaf), tree)


def _direction(
    config: OptimizerConfig, role_of: RoleOf, dtype: DTypeLike, share_out: ShareOut
) -> optax.GradientTransformation:
    adam = optax.scale_by_adam(*config.betas, config.epsilon)
    if config.optimizer != "muon":
        return adam

    def rule(name: str, weight: Any) -> str:
        # Not tables, nor what sees only one token of a sequence: Muon would take full steps on their noise.
        return "muon" if role_of(name, weight) is Role.HIDDEN_MATRIX else "adam"

    return optax.partition({"muon": scale_by_muon(dtype, share_out), "adam": adam}, partial(_by_name, rule))


def _share_of_rate(config: OptimizerConfig, role: Role, name: str, weight: Any) -> float:
    shares = {
        Role.TABLE: config.embedding_rate,
        Role.POSITION_TABLE: config.embedding_rate * config.position_rate,
    }
    if config.optimizer != "muon":
        return shares.get(role, 1)
    if role is not Role.HIDDEN_MATRIX:
        return shares.get(role, 1) * _ADAM_BESIDE_MUON
    # A matrix that widens must move further, for each of its outputs to change as much.
    return math.sqrt(max(weight.shape[1] / weight.shape[0], 1)) if is_kernel(name) else 1


def optimizer_chain(
    config: OptimizerConfig,
    role_of: RoleOf,
    dtype: DTypeLike = jnp.float32,
    share_out: ShareOut = operator.call,
) -> optax.GradientTransformation:
    """An L2 penalty if asked for, clipping by global norm, then Adam with decoupled weight decay.

    LAMB (You et al. 2020) then scales each matrix's update to the norm of that matrix. Like its authors'
    code, and unlike `optax.lamb`, it leaves biases and LayerNorm to Adam: a bias starts at 0.

    Muon takes Adam's place for the hidden matrices. `dtype` and `share_out` are for it.
    """

    def by_share(updates: Any, _: Any) -> Any:
        return _by_name(lambda name, x: x * _share_of_rate(config, role_of(name, x), name, x), updates)

    def decays(name: str, weight: Any) -> bool:
        # Positions that learn slowly hold their initial waves, which only decay would ever change.
        slow = config.position_rate < 1 and role_of(name, weight) is Role.POSITION_TABLE
        return decayed(weight) and not slow

    penalty = optax.add_decayed_weights(config.l2, decayed) if config.l2 else optax.identity()
    clip = clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity()
    trust = optax.masked(optax.scale_by_trust_ratio(), decayed)
    optimizer = optax.chain(
        penalty,
        clip,
        _direction(config, role_of, dtype, share_out),
        optax.stateless(by_share),
        optax.add_decayed_weights(config.weight_decay, partial(_by_name, decays)),
        trust if config.optimizer == "lamb" else optax.identity(),
        optax.scale_by_learning_rate(learning_rate(config)),
    )
    if not config.frozen:
        return optimizer
    return optax.partition(
        {"trained": optimizer, "frozen": optax.set_to_zero()},
        lambda weights: {name: "frozen" if name.startswith(config.frozen) else "trained" for name in weights},
    )
