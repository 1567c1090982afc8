"""What each layer's activation does: how often its units are active, and what gradient gets through.

A probe counts in the backward pass, and hands its counts back as the gradient of a weight of its own. So
they are summed over microbatches and devices like any gradient, and padding, which has none, is left out.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from bertjax.batch import Batch
from bertjax.training.step import Program
from bertjax.weights import Weights, weights_of

_BINS = 20
_ENOUGH_TOKENS = 1000
"""In each layer. The last one of a classifier sees only one of each example."""
_TALLY = ".activation.tally"


@jax.custom_vjp
def _tapped(x: Array, active: Array, tally: Array) -> Array:
    return x


def _count(active: Array, gradient: Array) -> tuple[Array, None, Array]:
    """Each unit's active tokens, then the tokens, then the gradient's square."""
    flat = gradient.reshape(-1, gradient.shape[-1]).astype(jnp.float32)
    real = (flat != 0).any(-1, keepdims=True)
    counts = (active.reshape(flat.shape) & real).sum(0)
    return gradient, None, jnp.concatenate([counts, jnp.stack([real.sum(), jnp.square(flat).sum()])])


_tapped.defvjp(lambda x, active, _: (x, active), _count)


class _Probe(nnx.Module):
    def __init__(self, activation: Callable[[Array], Array], units: int) -> None:
        self.activation = activation
        self.tally = nnx.Param(np.zeros(2 * (units + 2), np.float32))

    def __call__(self, x: Array) -> Array:
        below, above = jnp.split(self.tally[...], 2)
        return _tapped(self.activation(_tapped(x, x > 0, below)), x > 0, above)


class Diagnostics:
    """For each module of the program's network that has an `activation` and its number of `units`."""

    def __init__(self, program: Program) -> None:
        network = nnx.clone(program.network)
        modules: list[Any] = [module for _, module in nnx.iter_modules(network)]
        for module in modules:
            if hasattr(module, "activation") and hasattr(module, "units"):
                module.activation = nnx.data(_Probe(module.activation, module.units))
        self._zeros = {name: tally for name, tally in weights_of(network).items() if name.endswith(_TALLY)}
        probed = replace(program, network=network, dropout=False)

        def tallies(weights: Weights, batch: Batch) -> Weights:
            return probed.gradients(self._zeros, weights, batch, jnp.uint32(0), jnp.uint32(0))[1]

        self._tallies = jax.jit(tallies)

    def __call__(self, weights: Weights, batches: Iterable[Batch]) -> dict[str, dict[str, Any]]:
        """By module. One that no gradient reaches, as in a frozen encoder, is left out."""
        tallies = []
        for batch in batches:
            tallies.append(jax.device_get(self._tallies(weights, batch)))
            if not any(
                0 < sum(tally[name][-2] for tally in tallies) < _ENOUGH_TOKENS for name in self._zeros
            ):
                break
        means = {name: np.mean([tally[name] for tally in tallies], 0, float) for name in self._zeros}
        return {name.removesuffix(_TALLY): _summary(mean) for name, mean in means.items() if mean.any()}


def _summary(tally: np.ndarray) -> dict[str, Any]:
    below, above = np.split(tally, 2)
    rates = above[:-2] / above[-2]
    return {
        "never_active": float(np.mean(rates == 0)),
        "mean_rate": float(rates.mean()),
        "rates": np.histogram(rates, _BINS, (0, 1))[0].tolist(),
        "gradient": float(np.sqrt(below[-1])),
        "gradient_passed": float(np.sqrt(below[-1] / above[-1])),
    }
