"""Where arrays live. Rows are divided among all devices, and matrices among those of the `fsdp` axis."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from bertjax.batch import Batch
from bertjax.rounding import round_up
from bertjax.weights import Weights

AXES = "data", "fsdp"
BY_ROW, WHOLE = PartitionSpec(AXES), PartitionSpec()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Part:
    """A device's part of a matrix. Layers read `matrix[...]`, so it is whole only where it is used."""

    part: Array
    axis: int = field(metadata={"static": True})

    def __getitem__(self, index: Any) -> Array:
        return jax.lax.all_gather(self.part, "fsdp", axis=self.axis, tiled=True)[index]


@dataclass(frozen=True)
class Layout:
    mesh: Mesh | AbstractMesh

    @classmethod
    def of_all_hosts(cls, fsdp: int = 1) -> "Layout":
        devices = np.array(jax.devices()).reshape(-1, fsdp)
        if fsdp > 1 and jax.default_backend() == "tpu":  # So that the chips that share a matrix are close.
            devices = mesh_utils.create_device_mesh(devices.shape, allow_split_physical_axes=True)
        return cls(Mesh(devices, AXES, axis_types=(AxisType.Auto,) * 2))

    @classmethod
    def of_this_host(cls) -> "Layout":
        return cls(Mesh(np.array(jax.local_devices())[:, None], AXES, axis_types=(AxisType.Auto,) * 2))

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, WHOLE)

    def _divided_axis(self, array: Any) -> int | None:
        """From the shape alone, so the optimizer's state follows its weights. Vectors are too small."""
        parts = self.mesh.shape["fsdp"]
        if parts == 1 or array.ndim < 2:
            return None
        return next((axis for axis, size in enumerate(array.shape) if size % parts == 0), None)

    def _spec(self, array: Any) -> PartitionSpec:
        axis = self._divided_axis(array)
        return WHOLE if axis is None else PartitionSpec(*[None] * axis, "fsdp")

    def shardings(self, tree: Any) -> Any:
        """For weights or optimizer state."""
        return jax.tree.map(lambda array: NamedSharding(self.mesh, self._spec(array)), tree)

    def abstract(self, tree: Any) -> Any:
        """Their shapes, types and shardings."""
        return jax.tree.map(
            lambda array, where: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=where),
            tree,
            self.shardings(tree),
        )

    def place(self, tree: Any) -> Any:
        """From arrays that span the hosts, or whole ones of which each host has the same."""
        if self.replicated.is_fully_addressable:
            return jax.device_put(tree, self.shardings(tree))

        def put(array: Any, where: NamedSharding) -> Array:
            if isinstance(array, Array) and not array.is_fully_addressable:
                return jax.device_put(array, where)
            # `device_put` would first send it to every host, to check that all are equal.
            return jax.make_array_from_callback(array.shape, where, np.asarray(array).__getitem__)

        return jax.tree.map(put, tree, self.shardings(tree))

    def collect(self, tree: Any) -> Any:
        """Whole arrays on this host's devices, for it to use without the others."""
        here = self.of_this_host()

        def whole(array: Array) -> Array:
            if array.is_fully_addressable:
                return jax.device_put(array, here.replicated)
            return here.place(np.asarray(jax.jit(_same, out_shardings=self.replicated)(array)))

        return jax.tree.map(whole, tree)

    def share_out(self, function: Callable[[Array], Array], stack: Array) -> Array:
        """Within a step: `function(stack)`, each of whose matrices goes whole to one of the devices."""
        if (size := self.mesh.size) == 1:
            return function(stack)
        shape = next((size // n, n) for n in range(min(len(stack), size), 0, -1) if size % n == 0)
        mesh = (
            Mesh(self.mesh.devices.reshape(shape), AXES, axis_types=self.mesh.axis_types)
            if isinstance(self.mesh, Mesh)
            else AbstractMesh(shape, AXES, self.mesh.axis_types)
        )
        pin, shared = jax.lax.with_sharding_constraint, NamedSharding(mesh, PartitionSpec("fsdp"))
        # By way of whole copies, since XLA cannot go straight from one division to the other.
        return pin(pin(function(pin(pin(stack, self.replicated), shared)), shared), self.replicated)

    def shard(self, rows: int, build: Callable[[np.ndarray], Batch], at_least: int = 0) -> Batch:
        """A batch of that many rows, of which this host builds only its own, by their numbers.

        Empty rows, which weigh nothing, fill it up to `at_least` and to a multiple of the devices.
        """
        total = round_up(max(rows, at_least), self.mesh.size)
        by_row = NamedSharding(self.mesh, BY_ROW)
        numbers = np.arange(total)
        own = np.unique([numbers[rows] for rows in by_row.addressable_devices_indices_map((total,)).values()])
        real = own[own < rows]

        def spread(array: np.ndarray) -> Array:
            padded = np.zeros((len(own), *array.shape[1:]), array.dtype)
            padded[: len(real)] = array[: len(real)]
            return jax.make_array_from_process_local_data(by_row, padded, (total, *array.shape[1:]))

        # A host with nothing but empty rows still needs their shape.
        return jax.tree.map(spread, build(real if len(real) else numbers[:1]))

    def sum_over_devices(
        self,
        function: Callable[..., Any],
        weights: Weights,
        by_row: Any,
        *shared: Any,
        gradients: Collection[str] = (),
    ) -> Any:
        """Sums `function(weights, rows, *shared)`: its totals, then any named weights' `gradients`."""

        def total(x: Any, over: tuple[str, ...]) -> Any:
            return jax.lax.psum(x, tuple(axis for axis in over if self.mesh.shape[axis] > 1))

        def summed(*arguments: Any) -> Any:
            if not gradients:
                return total(function(*arguments), AXES)
            sums, by_name = function(*arguments)
            # The gradient of a gather has summed over `fsdp` already.
            return total(sums, AXES), {
                name: total(gradient.part, ("data",))
                if isinstance(gradient, _Part)
                else total(gradient, AXES)
                for name, gradient in by_name.items()
            }

        results = (WHOLE, {name: self._spec(weights[name]) for name in gradients}) if gradients else WHOLE
        return self._on_each_device(summed, results, weights, by_row, *shared)

    def map_rows(self, function: Callable[..., Any], weights: Weights, by_row: Any, *shared: Any) -> Any:
        """Joins the rows that `function(weights, rows, *shared)` gives."""
        return self._on_each_device(function, BY_ROW, weights, by_row, *shared)

    def _on_each_device(
        self, function: Callable[..., Any], results: Any, weights: Weights, by_row: Any, *shared: Any
    ) -> Any:
        """Each runs it on its own rows, so nothing but weights and results ever passes between them."""
        axes = {name: self._divided_axis(weight) for name, weight in weights.items()}

        def on_device(own: Weights, *rest: Any) -> Any:
            parts = {name: x if (axis := axes[name]) is None else _Part(x, axis) for name, x in own.items()}
            return function(parts, *rest)

        specs = {name: self._spec(weight) for name, weight in weights.items()}, BY_ROW, *[WHOLE] * len(shared)
        mapped = jax.shard_map(on_device, mesh=self.mesh, in_specs=specs, out_specs=results, check_vma=False)
        return mapped(weights, by_row, *shared)


def _same(x: Array) -> Array:
    return x
