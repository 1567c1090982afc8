import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bertjax as bj
from bertjax.data.corpus.prepared import Split
from bertjax.data.hashing import hash_of, shuffled
from tests.helpers import numbered_split, sequences, unmasked

PAD, UNK, CLS, SEP, MASK = range(5)
RANDOM = np.random.default_rng(0)
ARTICLES = [list(RANDOM.integers(4, 30, RANDOM.integers(3, 40))) for _ in range(150)]
quick = settings(max_examples=150, deadline=None, derandomize=True, database=None)


def rows_of(documents, **config):
    split, tokenizer = numbered_split(documents)
    return split, bj.Rows(split, tokenizer, bj.RowConfig(**config))


def pairs_of(batch):
    """A and B as offsets into the corpus, and the label."""
    tokens, nsp = unmasked(batch), batch.targets["nsp"]
    for row, columns in sequences(batch):
        ids, types = tokens[row, columns], batch.inputs.type_ids[row, columns]
        (slot,) = np.flatnonzero((nsp.positions[row] == columns[0]) & (nsp.weights[row] == 1))
        yield ids[types == 0][1:-1] - 5, ids[types == 1][:-1] - 5, nsp.labels[row, slot]


def document_of(split, offsets):
    return np.searchsorted(split.sentences[split.documents[:, 1]], offsets, "right")


@quick
@given(
    documents=st.lists(
        st.lists(st.integers(1, 12) | st.integers(1, 300), min_size=1, max_size=6), min_size=1, max_size=9
    ),
    objective=st.sampled_from(["mlm+nsp", "mlm"]),
    seq_len=st.integers(8, 140),
    mask_rate=st.sampled_from([0.01, 0.15, 0.5, 1.0]),
)
def test_any_corpus_gives_well_formed_rows(documents, objective, seq_len, mask_rate):
    split, rows = rows_of(documents, objective=objective, seq_len=seq_len, mask_rate=mask_rate)
    batch = rows.batch(range(12))
    tokens, (positions, labels, weights) = unmasked(batch), batch.targets["mlm"]
    assert (tokens[batch.inputs.sequence_ids == 0] == PAD).all()
    assert (labels[weights > 0] >= 5).all()
    assert (batch.inputs.sequence_ids[:, 0] == 1).all()
    for row, columns in sequences(batch):
        ids = tokens[row, columns]
        ends = np.flatnonzero(ids == SEP)
        assert ids[0] == CLS and ends[-1] == len(ids) - 1 and len(ends) == 1 + (objective == "mlm+nsp")
        np.testing.assert_array_equal(batch.inputs.positions[row, columns], np.arange(len(ids)))
        np.testing.assert_array_equal(batch.inputs.type_ids[row, columns], np.arange(len(ids)) > ends[0])
        for start, end in zip([0, *ends], ends, strict=False):
            text = ids[start + 1 : end] - 5
            assert len(text) and (np.diff(text) == 1).all() and len(set(document_of(split, text))) == 1
        targets = np.intersect1d(positions[row][weights[row] > 0], columns)
        assert len(targets) == max(1, round(mask_rate * (ids >= 5).sum()))


def test_a_row_depends_only_on_its_number_and_the_seed():
    _, rows = rows_of(ARTICLES)
    whole, part = rows.batch(range(40)), rows_of(ARTICLES)[1].batch([31, 7])
    np.testing.assert_array_equal(part.inputs.token_ids, whole.inputs.token_ids[[31, 7]])
    np.testing.assert_array_equal(part.targets["mlm"].positions, whole.targets["mlm"].positions[[31, 7]])
    assert (
        rows_of(ARTICLES, seed=1)[1].batch(range(40)).inputs.token_ids != whole.inputs.token_ids
    ).mean() > 0.9


def test_half_of_the_pairs_follow_and_the_rest_come_from_another_document():
    split, rows = rows_of(ARTICLES)
    batch = rows.batch(range(2000))
    pairs = list(pairs_of(batch))
    for a, b, label in pairs:
        assert (document_of(split, a[0]) != document_of(split, b[0])) == label
        assert label or 0 < b[0] - a[-1] < 128
    assert np.mean([label for *_, label in pairs]) == pytest.approx(0.5, abs=0.03)
    assert (batch.inputs.sequence_ids > 0).mean() > 0.99


def test_pairs_that_fit_are_whole_sentences_and_a_tenth_aim_short():
    _, rows = rows_of([[5] * 2000] * 5)
    batch = rows.batch(range(3000))
    first = batch.inputs.sequence_ids == 1
    assert np.mean(first.sum(1) < 128) == pytest.approx(0.1, abs=0.02)
    firsts = pairs_of(batch._replace(inputs=batch.inputs._replace(sequence_ids=first.astype(int))))
    for a, b, label in firsts:
        if len(a) + len(b) > 5:  # One sentence alone is cut in two.
            assert a[0] % 5 == b[0] % 5 == len(a) % 5 == len(b) % 5 == 0
            assert label or b[0] == a[-1] + 1


@pytest.mark.parametrize("documents", [ARTICLES, [[n] for n in RANDOM.integers(8, 30, 3000)]])
def test_the_form_of_b_does_not_give_the_label_away(documents):
    split, rows = rows_of(documents)
    starts = set(split.sentences)
    facts = np.array(
        [(y, len(b), b[0] in starts, b[-1] + 1 in starts) for _, b, y in pairs_of(rows.batch(range(3000)))]
    )
    assert facts[:, 0].mean() == pytest.approx(0.5, abs=0.03)
    for column in facts[:, 1:].T:
        assert column.std() == 0 or abs(np.corrcoef(facts[:, 0], column)[0, 1]) < 0.12


def test_negatives_of_a_single_document_come_from_far_away():
    _, rows = rows_of([[10] * 1000])
    distances = [abs(b[0] - a[0]) for a, b, label in pairs_of(rows.batch(range(300))) if label]
    assert len(distances) > 100 and min(distances) > 2000


@pytest.mark.parametrize("objective", ["mlm+nsp", "mlm"])
def test_every_document_is_seen_about_equally_often_whatever_its_shape(objective):
    kinds = [[12], [7, 9], [20] * 5, [15] * 100, [900]]
    documents = [kinds[n] for n in np.random.default_rng(1).integers(5, size=100)]
    split, rows = rows_of(documents, objective=objective)
    tokens = unmasked(rows.batch(range(60 * rows.per_epoch)))
    seen = np.bincount(document_of(split, tokens[tokens >= 5] - 5)) / split.lengths() / 60
    assert seen.mean() == pytest.approx(1, abs=0.15)
    assert seen.min() > 0.6 and seen.max() < 1.6


def test_an_epoch_covers_the_corpus_in_shuffled_order_and_the_next_differs():
    split, rows = rows_of(ARTICLES, objective="mlm")
    first, second = np.split(unmasked(rows.batch(range(2 * rows.per_epoch))), 2)
    assert len(np.unique(first[first >= 5])) > 0.95 * len(split.tokens)
    assert abs(np.corrcoef(first[:, 1], np.arange(len(first)))[0, 1]) < 0.15
    assert abs(np.corrcoef(first[:, 1], second[:, 1])[0, 1]) < 0.15


@quick
@given(size=st.integers(1, 3000), key=st.integers(0, 2**32))
def test_shuffling_is_a_permutation(size, key):
    order = shuffled(np.arange(size), size, hash_of(key, np.zeros(size, int)))
    np.testing.assert_array_equal(np.sort(order), np.arange(size))


def test_left_to_right_predicts_each_next_token_within_its_sequence():
    batch = rows_of([[9, 4], [3], [20]] * 9, objective="ltr")[1].batch(range(8))
    tokens, (positions, labels, weights) = batch.inputs.token_ids, batch.targets["mlm"]
    assert list(batch.targets) == ["mlm"] and MASK not in tokens
    rows, slots = np.nonzero(weights)
    np.testing.assert_array_equal(labels[rows, slots], tokens[rows, positions[rows, slots] + 1])
    assert weights.sum() == (tokens >= 5).sum()


def test_offsets_past_32_bits_work():
    tokens = np.broadcast_to(np.uint16(5), 2**33 + 4000)
    split = Split(tokens, 2**33 + 20 * np.arange(201), np.array([[0, 100], [100, 200]]))
    batch = bj.Rows(split, numbered_split([[1]])[1], bj.RowConfig()).batch([0, 2**40])
    assert (batch.inputs.sequence_ids > 0).mean() > 0.9
