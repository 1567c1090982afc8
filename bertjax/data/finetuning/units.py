"""Tokenized examples, and their places in packed rows."""

from array import array
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from bertjax.batch import Inputs, Targets
from bertjax.data.ragged import ranks_within


class Unit(NamedTuple):
    """What must lie together in one row: a text or a pair, a window, or all of a question's choices.

    `token_ids` are framed, and `parts` are the lengths of each sequence's two segments in turn. The head
    reads at `positions`, each of which has one of the `labels` (a number or an array) and of the `weights`.
    """

    token_ids: "array[int]"
    parts: tuple[int, ...]
    positions: Sequence[int]
    labels: Sequence[Any]
    weights: Sequence[float]


class Shape(NamedTuple):
    rows: int
    length: int
    slots: int


class Placement(NamedTuple):
    """Which units go in each row of a batch, by their numbers."""

    shape: Shape
    rows: Sequence[Sequence[int]]


def lay_out(units: Sequence[Unit], placement: Placement) -> tuple[Inputs, Targets]:
    """Each unit's targets take the next slots of its row. Padding has id 0, which nothing attends to."""
    rows, length, slots = placement.shape
    chosen = [units[number] for row in placement.rows for number in row]
    ids, parts, read, labels, weights = zip(*chosen, strict=True)
    row = np.repeat(np.arange(len(placement.rows)), [len(row) for row in placement.rows])

    def cells(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The row and the position of each item, where each unit has `sizes` items."""
        return np.repeat(row, sizes), ranks_within(np.bincount(row, sizes).astype(int))

    sizes, counts = (np.fromiter(map(len, arrays), int) for arrays in (ids, read))
    segments = np.fromiter(chain.from_iterable(parts), int)
    tokens, (target_rows, target_slots) = cells(sizes), cells(counts)
    inputs = Inputs(*np.zeros((4, rows, length), np.int32))
    token_ids, type_ids, positions, sequence_ids = map(np.asarray, inputs)
    token_ids[tokens] = np.concatenate(ids)
    type_ids[tokens] = np.repeat(np.arange(len(segments)) % 2, segments)
    positions[tokens] = ranks_within(segments.reshape(-1, 2).sum(1))
    sequence_ids[tokens] = (positions == 0).cumsum(1)[tokens]

    def slotted(values: Sequence[Sequence[Any]], dtype: type, offsets: np.ndarray | int = 0) -> np.ndarray:
        joined = np.concatenate([value for value in values if len(value)] or values)
        result: np.ndarray = np.zeros((rows, slots, *joined.shape[1:]), dtype)
        result[target_rows, target_slots] = joined + offsets
        return result

    starts = np.repeat(tokens[1][sizes.cumsum() - sizes], counts)
    return inputs, Targets(
        slotted(read, np.int32, starts), slotted(labels, np.float32), slotted(weights, np.float32)
    )


def collect(units: Sequence[Unit], placement: Placement, outputs: np.ndarray) -> dict[int, np.ndarray]:
    """The reverse of `lay_out`: each unit's own slots of [rows, slots, ...], by its number."""
    found = {}
    for row, numbers in zip(outputs, placement.rows, strict=False):
        start = 0
        for number in numbers:
            end = start + len(units[number].positions)
            found[number], start = row[start:end], end
    return found
