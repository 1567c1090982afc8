"""Activations by name. Settings and saved models hold the name, and this table gives the function."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from bertjax.errors import UsageError, require

Activation = Callable[[Array], Array]


def gelu(x: Array) -> Array:
    # Not jax.nn.gelu: its exact form goes through erfc, which costs several times as much as erf.
    return 0.5 * x * (1 + jax.lax.erf(x * math.sqrt(0.5)))


def leaky_relu(x: Array, slope: float = 0.01) -> Array:
    # Maas et al. give the slope as the gradient at 0, where jax.nn.leaky_relu has 1.
    return jnp.where(x > 0, x, slope * x)


_BUILT_IN: dict[str, Activation] = {
    "gelu": gelu,
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "leaky_relu": leaky_relu,
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
}
_registered: dict[str, Activation] = {}


def register_activation(name: str, function: Activation) -> None:
    """Make `function` usable as `activation=name`. Register it again before loading such a model."""
    require(name.isidentifier(), f"an activation's name must be an identifier, not {name!r}.")
    require(name not in _BUILT_IN, f"{name} is a built-in activation. Choose another name.")
    require(callable(function), f"the activation {name} must be a function of one array.")
    require(
        not isinstance(function, nnx.Module), f"the activation {name} must be a function, with no weights."
    )
    _registered[name] = function


def activation_name(activation: str | Activation) -> str:
    """The one spelling under which an activation is stored. A new function keeps its own name."""
    if not isinstance(activation, str):
        known = [name for name, each in (_BUILT_IN | _registered).items() if each is activation]
        if known:
            return known[0]
        name = getattr(activation, "__name__", "")
        require(
            name.isidentifier() and name not in _BUILT_IN,
            "this activation needs a name of its own to be saved under. "
            'Call bertjax.register_activation("my_name", function) and pass that name.',
        )
        register_activation(name, activation)
        return name
    function = get_activation(activation)
    if isinstance(function, partial) and function.func is leaky_relu:
        slope = function.keywords["slope"]
        return "leaky_relu" if slope == 0.01 else f"leaky_relu:{slope}"
    return activation


def get_activation(name: str) -> Activation:
    known = _BUILT_IN | _registered
    if name in known:
        return known[name]
    family, _, argument = name.partition(":")
    require(
        family == "leaky_relu",
        f"unknown activation {name!r}. Choose from {', '.join(known)} or leaky_relu:SLOPE, "
        f"or call bertjax.register_activation({name!r}, function) first.",
    )
    try:
        slope = float(argument)
    except ValueError:
        slope = math.nan
    if not math.isfinite(slope):
        raise UsageError(f"the slope in {name!r} must be a number, as in leaky_relu:0.2.")
    return partial(leaky_relu, slope=slope)


def sample_values(name: str) -> list[float]:
    """The activation at a few points, by which a run can tell it from another of the same name."""
    points = jnp.array([[-8.0, -3.0, -1.0, -0.3, 0.2, 1.0, 2.5, 7.0]])
    try:
        values = jax.jit(get_activation(name))(points)
    except TypeError:
        raise UsageError(
            f"the activation {name} must be a jax.numpy function of one array, with `where` in place of `if`."
        ) from None
    require(
        jnp.shape(values) == points.shape and np.isfinite(values).all(),
        f"the activation {name} must give a finite number for each element of its input.",
    )
    return values.tolist()[0]
