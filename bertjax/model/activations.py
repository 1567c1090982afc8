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
    if jnp.result_type(x) == jnp.bfloat16:
        return _rounded_gelu(x)
    # Not jax.nn.gelu: its exact form goes through erfc, which costs several times as much as erf.
    return 0.5 * x * (1 + jax.lax.erf(x * math.sqrt(0.5)))


@jax.custom_jvp
def _rounded_gelu(x: Array) -> Array:
    """The tanh form, which a GPU's product takes in. It is within 0.0005, and bfloat16 rounds 1 by 0.004."""
    return jax.nn.gelu(x, approximate=True)


@_rounded_gelu.defjvp
def _rounded_gelu_jvp(x: tuple[Array], dx: tuple[Array]) -> tuple[Array, Array]:
    # From the input alone, in float32.
    _, slope = jax.jvp(gelu, (x[0].astype(jnp.float32),), (jnp.ones(x[0].shape),))
    return _rounded_gelu(x[0]), (slope * dx[0]).astype(jnp.bfloat16)


def leaky_relu(x: Array, slope: float = 0.01) -> Array:
    # Maas et al. give the slope as the gradient at 0, where jax.nn.leaky_relu has 1.
    return jnp.where(x > 0, x, slope * x)


def squared_relu(x: Array) -> Array:
    return jnp.square(jax.nn.relu(x))


_BUILT_IN: dict[str, Activation] = {
    "gelu": gelu,
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "relu2": squared_relu,
    "leaky_relu": leaky_relu,
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
}
_registered: dict[str, list[Activation]] = {}
"""The functions that have each name, the newest last. Those that one factory makes share theirs."""
_UNNAMED = "custom"
_SAMPLE = [-8.0, -3.0, -1.0, -0.3, 0.2, 1.0, 2.5, 7.0]


def register_activation(name: str, function: Activation) -> None:
    """Make `function` usable as `activation=name`. Register it again before loading such a model."""
    require(name.isidentifier(), f"an activation's name must be an identifier, not {name!r}.")
    require(callable(function), f"the activation {name} must be a function of one array.")
    _require_no_weights(name, function)
    if name in _BUILT_IN:
        require(built_in_name(function) == name, f"{name} is a built-in activation. Choose another name.")
    else:
        _registered[name] = [function]


def _require_no_weights(name: str, function: Activation) -> None:
    require(
        not isinstance(function, nnx.Module), f"the activation {name} must be a function, with no weights."
    )


def name_of(function: Activation, preferred: str = "") -> str:
    """A name that no built-in activation but this one has: `preferred`, if it is known by that."""
    if isinstance(function, partial) and function.func is leaky_relu:
        slope = function.keywords["slope"]
        return "leaky_relu" if slope == 0.01 else f"leaky_relu:{slope}"
    known = [name for name, known in _BUILT_IN.items() if known is function]
    known += [name for name, functions in _registered.items() if function in functions]
    if known:
        return preferred if preferred in known else known[0]
    own = getattr(function, "__name__", "")
    return own if own.isidentifier() and own not in _BUILT_IN else _UNNAMED


def activation_name(activation: str | Activation) -> str:
    """The one spelling under which an activation is stored."""
    if isinstance(activation, str):
        return name_of(get_activation(activation), activation)
    require(callable(activation), f"activation must be a name or a function, not {activation!r:.60}.")
    require(
        name_of(activation) != _UNNAMED or activation in _registered.get(_UNNAMED, ()),
        "this activation needs a name of its own to be saved under. "
        'Call bertjax.register_activation("my_name", function) and pass that name.',
    )
    return remembered(activation)


def remembered(activation: Activation) -> str:
    """Its name, which from now on gives it."""
    name = name_of(activation)
    _require_no_weights(name, activation)
    if name.partition(":")[0] not in _BUILT_IN:
        _registered[name] = [
            *(other for other in _registered.get(name, ()) if other != activation),
            activation,
        ]
    return name


def get_activation(name: str) -> Activation:
    """The function that a built-in or registered `name` stands for."""
    known = _BUILT_IN | {name: functions[-1] for name, functions in _registered.items()}
    if name in known:
        return known[name]
    family, _, argument = name.partition(":")
    require(
        family == "leaky_relu",
        f"unknown activation {name!r}. Choose from {', '.join(known)} or leaky_relu:SLOPE, "
        f"or call bertjax.register_activation({name!r}, function) first, in a module for --import.",
    )
    try:
        slope = float(argument)
    except ValueError:
        slope = math.nan
    if not math.isfinite(slope):
        raise UsageError(f"the slope in {name!r} must be a number, as in leaky_relu:0.2.")
    return partial(leaky_relu, slope=slope)


def sample_values(function: Activation) -> list[float]:
    """The activation at a few points, by which a run can tell it from another of the same name."""
    name, points = name_of(function), jnp.array([_SAMPLE])
    try:
        values = jax.jit(function)(points)
    except TypeError:
        raise UsageError(
            f"the activation {name} must be a jax.numpy function of one array, with `where` in place of `if`."
        ) from None
    require(
        jnp.shape(values) == points.shape and np.isfinite(values).all(),
        f"the activation {name} must give a finite number for each element of its input.",
    )
    return values.tolist()[0]


def with_values(name: str, values: list[float]) -> Activation | None:
    """Of the functions with that name, the one whose `sample_values` these are, but for rounding."""
    functions = reversed(_registered.get(name) or [get_activation(name)])
    return next(
        (function for function in functions if np.allclose(sample_values(function), values, 2e-5, 2e-5)), None
    )


def built_in_name(function: Activation) -> str | None:
    """That of the built-in activation which gives the same values, whatever this one is called."""
    if (name := name_of(function)) in _BUILT_IN:
        return name
    far = np.geomspace(10, 1e4, 20)
    points = jnp.float32(np.concatenate([-far, np.linspace(-10, 10, 400), far]))[None]
    values = function(points)
    return next((n for n, known in _BUILT_IN.items() if np.allclose(values, known(points), 1e-5, 2e-6)), None)
