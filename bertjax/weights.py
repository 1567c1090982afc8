"""A model's parameters as one flat dict, the form in which they are trained, saved and converted.

To a user, every dense layer has a `kernel` of [inputs, outputs]. In the dict, one that narrows is a `weight`
of [outputs, inputs]: with its narrower side first, a CPU transposes less to find its gradient.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import jax
import numpy as np
from flax import nnx

Weights = dict[str, Any]
"""Arrays by dotted path, such as `encoder.layers.0.attention.query.kernel`."""
"""A Flax NNX module, or a tree of arrays."""


class Role(Enum):
    """What a weight is for. An optimizer may treat each kind in its own way."""

    TABLE = auto()
    POSITION_TABLE = auto()
    HIDDEN_MATRIX = auto()
    HEAD = auto()
    VECTOR = auto()


RoleOf = Callable[[str, Any], Role]
"""From a weight's name and its array."""


def role_by_shape(name: str, weight: Any) -> Role:
    return Role.HIDDEN_MATRIX if weight.ndim == 2 else Role.VECTOR


class NarrowingKernel(nnx.Param):
    """A matrix with fewer outputs than inputs."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Transposed:
    """Within a step, the value of such a kernel. A layer can multiply by `weight` without turning it."""

    weight: Any

    def __getitem__(self, index: Any) -> jax.Array:
        return self.weight[...].T[index]


def is_kernel(name: str) -> bool:
    """Is that matrix [inputs, outputs]?"""
    return name.endswith("kernel")


def variables_of(module: nnx.Module) -> dict[str, Any]:
    return {_name(path): variable for path, variable in nnx.to_flat_state(nnx.state(module, nnx.Param))}


class LiveWeights:
    """Gives a module's weights as it holds them at each call, without a copy. `with_weights` takes these."""

    def __init__(self, module: nnx.Module) -> None:
        self._module = module
        self._find()

    def __call__(self) -> Weights:
        if any(owner.get(name) is not part for owner, name, part in self._parts):
            self._find()
        return {name: variable.get_raw_value() for name, variable in self._variables.items()}

    def _find(self) -> None:
        """This takes milliseconds, so it is done again only when a user has replaced a part."""
        self._variables = variables_of(self._module)
        self._parts = [
            (vars(owner), name, part)
            for _, owner in nnx.iter_modules(self._module)
            for name, part in vars(owner).items()
            if isinstance(part, nnx.Module | nnx.Variable)
        ]


def weights_of(model: Any) -> Weights:
    if not isinstance(model, nnx.Module):
        return {leaf_name(path): leaf for path, leaf in jax.tree.leaves_with_path(model)}
    weights = {}
    for name, variable in variables_of(model).items():
        if isinstance(variable, NarrowingKernel):
            weights[_as_weight(name)] = _transposed(variable.get_raw_value())
        else:
            weights[name] = variable.get_raw_value()
    return weights


def with_weights[Module](model: Module, weights: Mapping[str, Any]) -> Module:
    """A copy of `model`, which may be abstract, that holds `weights`."""
    if not isinstance(model, nnx.Module):
        return jax.tree.map_with_path(lambda path, _: weights[leaf_name(path)], model)

    def filled(path: tuple[Any, ...], variable: Any) -> Any:
        name = _name(path)
        return variable.replace(weights[name] if name in weights else _as_kernel(weights[_as_weight(name)]))

    graph, state = nnx.split(model)
    return nnx.merge(graph, nnx.map_state(filled, state))


def leaf_name(path: tuple[Any, ...]) -> str:
    """For the path of a leaf in a JAX tree."""
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def _as_weight(name: str) -> str:
    return name.removesuffix("kernel") + "weight"


def _transposed(matrix: Any) -> Any:
    if isinstance(matrix, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(matrix.shape[::-1], matrix.dtype)
    # In NumPy it is a view, and nothing is compiled.
    return matrix.T if isinstance(matrix, jax.core.Tracer) else np.asarray(matrix).T


def _as_kernel(weight: Any) -> Any:
    if isinstance(weight, np.ndarray):
        return weight.T
    if isinstance(weight, jax.Array) and not isinstance(weight, jax.core.Tracer):
        return jax.device_put(_transposed(weight), weight.sharding if weight.committed else None)
    return Transposed(weight)
