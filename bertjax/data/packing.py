"""Laying planned sequences out as packed rows."""

from itertools import chain

import numpy as np

from bertjax.batch import Inputs, Targets
from bertjax.data.pairs import Spans
from bertjax.data.ragged import ranks_within
from bertjax.tokenizer import Tokenizer


def as_targets(shape: tuple[int, int], rows: np.ndarray, columns: np.ndarray, labels: np.ndarray) -> Targets:
    """Targets, given in order of row, each in the next free slot of its row."""
    targets = Targets(np.zeros(shape, np.int32), np.zeros(shape, np.int32), np.zeros(shape, np.float32))
    slots = ranks_within(np.bincount(rows))
    for array, values in zip(targets, (columns, labels, 1), strict=True):
        array[rows, slots] = values  # type: ignore[index]
    return targets


def pack(
    plans: list[list[Spans]], tokens: np.ndarray, tokenizer: Tokenizer, length: int, max_sequences: int
) -> tuple[Inputs, Targets]:
    """Rows of `[CLS] A [SEP]` or `[CLS] A [SEP] B [SEP]`, and at each [CLS] whether its B is random."""
    flat = np.fromiter(chain.from_iterable(chain.from_iterable(plans)), np.int64)
    a_start, a_length, b_start, b_length, is_random = flat.reshape(-1, len(Spans._fields)).T
    per_row = np.fromiter(map(len, plans), np.int64)
    rows, numbers = np.repeat(np.arange(len(plans)), per_row), ranks_within(per_row)
    sizes = a_length + 2 + b_length + (b_length > 0)
    before = sizes.cumsum() - sizes
    columns = before - before[np.arange(len(sizes)) - numbers]
    starts = rows * length + columns

    token_ids = np.full(len(plans) * length, tokenizer.special_id("pad"), np.int32)
    type_ids, positions, sequence_ids = np.zeros((3, len(token_ids)), np.int32)
    offsets = ranks_within(sizes)
    cells = np.repeat(starts, sizes) + offsets
    positions[cells] = offsets
    sequence_ids[cells] = np.repeat(numbers + 1, sizes)
    type_ids[cells] = offsets >= np.repeat(a_length + 2, sizes)
    token_ids[cells] = tokenizer.special_id("sep")
    token_ids[starts] = tokenizer.special_id("cls")
    for first, source, count in (starts + 1, a_start, a_length), (starts + a_length + 2, b_start, b_length):
        offsets = ranks_within(count)
        token_ids[np.repeat(first, count) + offsets] = tokens[np.repeat(source, count) + offsets]

    inputs = Inputs(*(each.reshape(-1, length) for each in (token_ids, type_ids, positions, sequence_ids)))
    return inputs, as_targets((len(plans), max_sequences), rows, columns, is_random)
