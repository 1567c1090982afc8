import random

import numpy as np
import pytest

import bertjax as bj
from bertjax.data.corpus.prepared import Split
from bertjax.model.ops.losses import END, START
from bertjax.tokenization.tokenizer import Specials

GLUE = [f"w{number}" for number in range(99)]
NAMES, YEARS = ([f"{kind}{number}" for number in range(200)] for kind in ("name", "year"))
TOKENIZER = bj.Tokenizer((*Specials(), ".", *GLUE, *NAMES, *YEARS))
FIRST_WORD, SEPARATOR = len(Specials()), TOKENIZER.special_id("sep")


@pytest.fixture(scope="module")
def split():
    """Sentences of common words, in which a name and a year each have neighbours of their own."""
    rng, sentences = random.Random(0), []
    for _ in range(3000):
        name, year = ["w0", rng.choice(NAMES), "w1"], ["w2", rng.choice(YEARS), "."]
        words = rng.choices(GLUE[3:], k=rng.randint(2, 12)) + name + rng.choices(GLUE[3:], k=3) + year
        sentences.append([TOKENIZER.ids[word] for word in words])
    documents = np.arange(0, 3000, 20)[:, None] + [0, 20]
    return Split(np.concatenate(sentences), np.cumsum([0, *map(len, sentences)]), documents)


def rows_of(split, **changes):
    return bj.Rows(split, TOKENIZER, bj.RowConfig(**{"drills": True} | changes))


def pairs_in(inputs):
    """The row, and the positions of both texts."""
    for row, sequence_ids in enumerate(inputs.sequence_ids):
        for sequence in range(1, sequence_ids.max() + 1):
            start, *positions, _ = np.flatnonzero(sequence_ids == sequence)
            border = list(inputs.token_ids[row, positions]).index(SEPARATOR)
            yield row, start, positions[:border], positions[border + 1 :]


@pytest.mark.parametrize("seq_len", [8, 24, 128, 300])
def test_a_token_matches_if_the_model_can_see_it_in_the_other_text(split, seq_len):
    inputs, targets = rows_of(split, seq_len=seq_len).batch(range(100))
    expected = np.zeros(inputs.token_ids.shape, bool)
    for row, _, first, second in pairs_in(inputs):
        tokens = inputs.token_ids[row]
        for own, other in (first, second), (second, first):
            expected[row, own] = [token >= FIRST_WORD and token in tokens[other] for token in tokens[own]]
    matches = targets["drill_matches"]
    np.testing.assert_array_equal(matches.labels[..., 0], expected)
    np.testing.assert_array_equal(matches.weights, inputs.token_ids >= FIRST_WORD)
    for position in range(seq_len):
        sides = expected[:, max(position - 8, 0) : position], expected[:, position + 1 : position + 9]
        np.testing.assert_array_equal(matches.labels[:, position, 1:].T > 0, [side.any(1) for side in sides])


def test_overlap_ranges_from_nothing_to_near_copies_and_follows_the_shared_tokens(split):
    inputs, targets = rows_of(split).batch(range(600), progress=0)
    overlap, shares = targets["drill_overlap"], []
    labels, pairs = overlap.labels[overlap.weights > 0], list(pairs_in(inputs))
    assert list(overlap.positions[overlap.weights > 0]) == [start for _, start, _, _ in pairs]
    for row, _, first, second in pairs:
        first, second = set(inputs.token_ids[row, first]), set(inputs.token_ids[row, second])
        shares.append(len(first & second) / len(first | second))
    assert labels.min() == 0 and 0.9 < labels.max() <= 1
    assert np.corrcoef(labels, shares)[0, 1] > 0.9


def test_a_question_has_words_from_around_its_answer_and_hints_at_its_kind(split):
    inputs, targets = rows_of(split).batch(range(500))
    labels, near, far, hints, unanswered = targets["drill_answers"].labels, [], [], [], 0
    asked = [pair for pair in pairs_in(inputs) if labels[pair[0]].any()]
    for row, _, question, passage in asked:
        tokens = inputs.token_ids[row]
        (first,), (last,) = np.flatnonzero(labels[row] & START), np.flatnonzero(labels[row] & END)
        if last == 0:
            unanswered += 1
            continue
        assert passage[0] <= first <= last <= passage[-1]
        assert TOKENIZER.vocabulary[tokens[last]] in NAMES + YEARS
        near.append(np.isin(tokens[first - 6 : first], tokens[question]).sum())
        far.append(np.isin(tokens[passage[-6:] if first < 60 else passage[:6]], tokens[question]).sum())
        kinds = [TOKENIZER.vocabulary[token][:4] for token in (tokens[first], *tokens[question[:2]])]
        hints.append(kinds[0] in kinds[1:])
    assert len(asked) > 300 and 0 < unanswered < len(asked) / 3
    assert np.mean(near) > 2.5 * np.mean(far) and np.mean(hints) > 0.6


def test_questions_come_late_and_only_rewritten_rows_lose_their_other_targets(split):
    plain = rows_of(split, drills=False).batch(range(200))
    for progress, least, most in (0.5, 1, 30), (0.9, 130, 190):
        inputs, targets = rows_of(split).batch(range(200), progress)
        kept = (inputs.token_ids == plain.inputs.token_ids).all(1)
        assert least <= (~kept).sum() <= most
        assert targets["drill_answers"].weights.any() == (progress > 0.8)
        for head, wanted in plain.targets.items():
            np.testing.assert_array_equal(targets[head].weights, wanted.weights * kept[:, None])


def test_a_row_is_the_same_alone_as_among_others(split):
    rows = rows_of(split)
    together = rows.batch(range(60))
    for number in range(60):
        np.testing.assert_equal(rows.batch([number]), together.only([number]))
