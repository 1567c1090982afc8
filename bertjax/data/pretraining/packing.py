"""Laying planned sequences out as packed rows."""

from itertools import chain

import numpy as np

from bertjax.batch import Inputs, Targets
from bertjax.data.pretraining.pairs import Spans
from bertjax.data.ragged import ranks_within
from bertjax.tokenization.tokenizer import Tokenizer


def as_targets(
    shape: tuple[int, int], rows: np.ndarray, positions: np.ndarray, labels: np.ndarray
) -> Targets:
    """Targets, given in order of row, each in the next free slot of its row."""
    label_type = np.float32 if labels.dtype.kind == "f" else np.int32
    at, wanted = np.zeros(shape, np.int32), np.zeros((*shape, *labels.shape[1:]), label_type)
    weights, slots = np.zeros(shape, np.float32), ranks_within(np.bincount(rows))
    at[rows, slots], wanted[rows, slots], weights[rows, slots] = positions, labels, 1
    return Targets(at, wanted, weights)


def pack(
    plans: list[list[Spans]], tokens: np.ndarray, tokenizer: Tokenizer, length: int, max_sequences: int
) -> tuple[Inputs, Targets]:
    """Rows of framed texts or pairs, and at each sequence's start whether its second text is random."""
    flat = np.fromiter(chain.from_iterable(chain.from_iterable(plans)), np.int64)
    a_start, a_length, b_start, b_length, is_random = flat.reshape(-1, len(Spans._fields)).T
    frame, paired = tokenizer.frame, b_length > 0
    second_start = len(frame.opening) + a_length + len(frame.between)
    sizes = a_length + b_length + np.where(paired, frame.size(pair=True), frame.size(pair=False))

    per_row = np.fromiter(map(len, plans), np.int64)
    rows, numbers = np.repeat(np.arange(len(plans)), per_row), ranks_within(per_row)
    before = sizes.cumsum() - sizes
    starts_in_row = before - before[np.arange(len(sizes)) - numbers]
    starts = rows * length + starts_in_row

    token_ids = np.full(len(plans) * length, tokenizer.special_id("pad"), np.int32)
    type_ids, positions, sequence_ids = np.zeros((3, len(token_ids)), np.int32)
    offsets = ranks_within(sizes)
    cells = np.repeat(starts, sizes) + offsets
    positions[cells] = offsets
    sequence_ids[cells] = np.repeat(numbers + 1, sizes)
    type_ids[cells] = offsets >= np.repeat(np.where(paired & frame.marks_second, second_start, sizes), sizes)
    for firsts, specials in (
        (starts, frame.opening),
        ((starts + second_start - len(frame.between))[paired], frame.between),
        (starts + sizes - len(frame.closing), frame.closing),
    ):
        token_ids[firsts[:, None] + np.arange(len(specials))] = specials
    for firsts, source, count in (
        (starts + len(frame.opening), a_start, a_length),
        (starts + second_start, b_start, b_length),
    ):
        offsets = ranks_within(count)
        token_ids[np.repeat(firsts, count) + offsets] = tokens[np.repeat(source, count) + offsets]

    inputs = Inputs(*(array.reshape(-1, length) for array in (token_ids, type_ids, positions, sequence_ids)))
    return inputs, as_targets((len(plans), max_sequences), rows, starts_in_row, is_random)
