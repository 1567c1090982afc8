import random
from array import array

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bertjax as bj
from bertjax.data.finetuning.batching import Epochs, fill_batches
from bertjax.data.finetuning.dev_split import hold_out
from bertjax.data.finetuning.examples import Example
from bertjax.data.finetuning.labels import class_names
from bertjax.data.finetuning.units import Unit, collect, lay_out
from bertjax.data.finetuning.windows import windows
from tests.helpers import toy_sentence, toy_tokenizer

quick = settings(max_examples=60, derandomize=True, deadline=None)
some_lengths = st.lists(st.integers(2, 70), min_size=1, max_size=80)


def units_of(lengths):
    """Unit n is n + 1 repeated, and is read at its last token."""
    return [
        Unit(array("i", [n + 1] * size), (2, size - 2), (size - 1,), (n,), (1,))
        for n, size in enumerate(lengths)
    ]


def assert_laid_out(units, placement):
    inputs, targets = lay_out(units, placement)
    assert targets.weights.sum() == sum(map(len, placement.rows))
    for row, numbers in enumerate(placement.rows):
        for place, number in enumerate(numbers, 1):
            columns, size = np.flatnonzero(inputs.sequence_ids[row] == place), len(units[number].token_ids)
            found = [array[row, columns].tolist() for array in inputs[:3]]
            assert found == [[number + 1] * size, [0, 0] + [1] * (size - 2), list(range(size))]
            assert collect(units, placement, targets.positions)[number] == [columns[-1]]


@quick
@given(some_lengths, st.integers(1, 40))
def test_an_epoch_holds_each_unit_once_in_batches_no_larger_than_asked(lengths, batch_size):
    units = units_of(lengths)
    epochs = Epochs(units, batch_size, 2, 0, 128)
    assert epochs.per_epoch == -(-len(units) // batch_size)
    for first in 0, epochs.per_epoch:
        placements = [epochs.placement(first + step) for step in range(epochs.per_epoch)]
        batches = [[n for row in placement.rows for n in row] for placement in placements]
        assert sorted(n for batch in batches for n in batch) == list(range(len(units)))
        assert all(0 < len(batch) <= batch_size for batch in batches)
        for placement in placements:
            assert_laid_out(units, placement)


@quick
@given(some_lengths, st.sampled_from([None, 1, 3]), st.booleans())
def test_batches_to_predict_on_hold_each_unit_once(lengths, rows, every_token):
    units = units_of(lengths)
    placements = list(fill_batches(units, 256, rows, every_token))
    assert sorted(n for placement in placements for row in placement.rows for n in row) == list(
        range(len(units))
    )
    for placement in placements:
        assert_laid_out(units, placement)


def test_steps_are_nearly_full_and_mixed_anew_each_epoch_whatever_the_order_of_the_file():
    lengths = np.sort(np.random.default_rng(0).lognormal(2.5, 0.7, 6400).clip(3, 128).astype(int))
    epochs = Epochs(units_of(lengths.tolist()), 32, 2, 0, 128)
    assert lengths.sum() / (epochs.per_epoch * epochs.shape.rows * epochs.shape.length) > 0.9
    first, second = (
        [{n for row in epochs.placement(start + step).rows for n in row} for step in range(200)]
        for start in (0, 200)
    )
    assert max(len(a & b) for a in first for b in second) < 8
    assert abs(np.corrcoef(range(200), [np.median(list(batch)) for batch in first])[0, 1]) < 0.2


@pytest.mark.parametrize("batch_size", [8, 32, 256, 512])
def test_full_length_examples_take_no_more_room_than_they_fill(batch_size):
    rows, length, _ = Epochs(units_of([128] * 1024), batch_size, 1, 0, 768).shape
    assert (rows, length) == (batch_size, 128)


@quick
@given(st.integers(0, 200), st.integers(1, 40), st.none() | st.integers(1, 60))
def test_each_token_belongs_to_one_window(count, room, stride):
    found = list(windows(count, room, stride))
    assert [token for window in found for token in window.own] == list(range(count))
    assert all(len(tokens) <= room and set(own) <= set(tokens) for tokens, own in found)


def test_a_held_out_tenth_shares_no_text_with_training_and_takes_no_last_example_of_a_class():
    examples = [Example("", (f"text {n % 150}",), "common") for n in range(300)]
    examples += [Example("", (f"rare {n}",), n) for n in range(100)]

    def split(examples):
        return hold_out(
            examples, [example.texts[0] for example in examples], lambda example: [example.label], None
        )

    training, held = split(examples)
    assert (len(training), len(held)) == (360, 40) and {example.label for example in held} == {"common"}
    assert not {example.texts for example in training} & {example.texts for example in held}
    assert set(split(examples[::-1])[1]) == set(held)
    with pytest.raises(bj.UsageError, match="too few"):
        split(examples[-3:])


@pytest.mark.parametrize(
    "ordered",
    [
        ("-1", "2", "10"),
        ("negative", "Neutral", "positive"),
        ("not_equivalent", "equivalent"),
        ("False", "True"),
    ],
)
def test_labels_have_a_fixed_order_with_the_positive_last(ordered):
    assert class_names(ordered) == class_names([*ordered[::-1] * 2, ordered[0].upper()]) == ordered


@pytest.mark.parametrize("seed", range(5))
def test_a_rare_label_is_on_both_sides_of_the_split(seed):
    rng = random.Random(seed)
    examples = [Example("", (toy_sentence(rng, 6, 6),), n < 3) for n in range(60)]
    parts = hold_out(
        examples, [example.texts[0] for example in examples], lambda e: [e.label], toy_tokenizer()
    )
    assert [{example.label for example in part} for part in parts] == [{False, True}] * 2
