"""A module's parameters as one flat dict, the form in which they are trained, saved and converted."""

from collections.abc import Mapping
from typing import Any, TypeVar

from flax import nnx

Weights = dict[str, Any]
"""Arrays by dotted path, such as `encoder.layers.0.attention.query.kernel`."""
Module = TypeVar("Module", bound=nnx.Module)


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def variables_of(module: nnx.Module) -> dict[str, Any]:
    """The module's own, so they show later changes. Finding them takes milliseconds."""
    return {_name(path): each for path, each in nnx.to_flat_state(nnx.state(module, nnx.Param))}


def values_of(variables: Mapping[str, Any]) -> Weights:
    return {name: each.get_raw_value() for name, each in variables.items()}


def weights_of(module: nnx.Module) -> Weights:
    return values_of(variables_of(module))


def with_weights(module: Module, weights: Mapping[str, Any]) -> Module:
    """A copy of `module`, which may be abstract, that holds `weights`."""
    graph, state = nnx.split(module)
    return nnx.merge(graph, nnx.map_state(lambda path, each: each.replace(weights[_name(path)]), state))
