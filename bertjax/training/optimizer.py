"""The paper's optimizer and LAMB, composed in optax."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from bertjax.config import OptimizerConfig


def learning_rate(config: OptimizerConfig) -> optax.Schedule:
    """Rises linearly from 0 over the warm-up, then falls linearly to 0 at the end of the run."""
    rise = optax.linear_schedule(0.0, config.lr, config.warmup_steps)
    fall = optax.linear_schedule(config.lr, 0.0, config.steps - config.warmup_steps)
    return optax.join_schedules([rise, fall], [config.warmup_steps])


def decayed(weights: Any) -> Any:
    # By shape, which no renaming can break: biases and LayerNorm are the only vectors.
    return jax.tree.map(lambda each: each.ndim > 1, weights)


def clip_by_global_norm(limit: float) -> optax.GradientTransformation:
    # optax's own divides each element, which XLA will not fuse into Adam: one more pass over memory.
    def clip(gradients: optax.Updates, _: Any) -> optax.Updates:
        return optax.tree.scale(limit / jnp.maximum(optax.tree.norm(gradients), limit), gradients)

    return optax.stateless(clip)


def make_optimizer(config: OptimizerConfig) -> optax.GradientTransformation:
    """An L2 penalty if asked for, clipping by global norm, then Adam with decoupled weight decay.

    LAMB (You et al. 2020) then scales each matrix's update to the norm of that matrix. Like its authors'
    code, and unlike `optax.lamb`, it leaves biases and LayerNorm to Adam: a bias starts at 0.
    """
    penalty = optax.add_decayed_weights(config.l2, decayed) if config.l2 else optax.identity()
    clip = clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity()
    optimizer = optax.chain(
        penalty,
        clip,
        optax.scale_by_adam(*config.betas, config.epsilon),
        optax.add_decayed_weights(config.weight_decay, decayed),
        optax.masked(optax.scale_by_trust_ratio(), decayed)
        if config.optimizer == "lamb"
        else optax.identity(),
        optax.scale_by_learning_rate(learning_rate(config)),
    )
    if not config.frozen:
        return optimizer
    return optax.partition(
        {"trained": optimizer, "frozen": optax.set_to_zero()},
        lambda weights: {name: "frozen" if name.startswith(config.frozen) else "trained" for name in weights},
    )
