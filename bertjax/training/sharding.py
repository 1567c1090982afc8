"""Where arrays live: weights on every device, rows divided among them."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from bertjax.batch import Batch


def all_devices() -> Mesh:
    return Mesh(np.array(jax.devices()), ("data",), axis_types=(AxisType.Auto,))


@dataclass(frozen=True)
class Layout:
    """A step's rows go through the mesh in `passes` equal parts, whose gradients are summed."""

    mesh: Mesh
    passes: int = 1

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    def replicate(self, tree: Any) -> Any:
        return jax.device_put(tree, self.replicated)

    def shard(self, batch: Batch, rows: int = 0) -> Batch:
        """Arrays of [passes, rows, ...]. Empty rows, which weigh nothing, fill up to a multiple or `rows`."""
        multiple = self.passes * self.mesh.size
        total = -(-max(rows, np.shape(batch.inputs.token_ids)[0]) // multiple) * multiple

        def divide(array: np.ndarray) -> np.ndarray:
            padded = np.zeros((total, *array.shape[1:]), array.dtype)
            padded[: len(array)] = array
            return padded.reshape(self.passes, -1, *array.shape[1:])

        by_row = NamedSharding(self.mesh, PartitionSpec(None, self.mesh.axis_names))
        return jax.device_put(jax.tree.map(divide, batch), by_row)


def passes_needed(rows_per_device: int, rows_that_fit: int) -> int:
    """The fewest passes that fit or, if a few more divide the rows evenly, those."""
    fewest = -(-rows_per_device // max(rows_that_fit, 1))
    return next((n for n in range(fewest, 2 * fewest) if rows_per_device % n == 0), fewest)
