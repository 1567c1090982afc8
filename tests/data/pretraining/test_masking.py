import numpy as np
import pytest

import bertjax as bj
from bertjax.data.corpus.prepared import Split
from bertjax.tokenization.tokenizer import Specials
from tests.helpers import sequences, unmasked

UNK, MASK = 1, 4
TOKENIZER = bj.Tokenizer((*Specials(), *(f"w{n}" for n in range(495)), *(f"##{n}" for n in range(500))))


def batch_of(tokens, rows=2000, **config):
    split = Split(tokens, np.arange(0, len(tokens) + 1, 20), np.array([[0, len(tokens) // 20]]))
    return bj.Rows(split, TOKENIZER, bj.RowConfig(objective="mlm", **config)).batch(range(rows))


def random_text(low=5):
    return np.random.default_rng(0).integers(low, 800, 20_000)


@pytest.mark.parametrize(
    "mix", [(0.8, 0.1, 0.1), (1, 0, 0), (0.8, 0, 0.2), (0.8, 0.2, 0), (0, 0.2, 0.8), (0, 0, 1)]
)
def test_targets_are_masked_kept_and_replaced_in_the_stated_shares(mix):
    batch = batch_of(random_text(), mask_mix=mix)
    positions, labels, weights = batch.targets["mlm"]
    shown, labels = np.take_along_axis(batch.inputs.token_ids, positions, 1)[weights > 0], labels[weights > 0]
    replaced = shown[(shown != MASK) & (shown != labels)]
    shares = np.mean(shown == MASK), np.mean(shown == labels), len(replaced) / len(shown)
    np.testing.assert_allclose(shares, mix, atol=0.01)
    if mix[2]:
        assert (replaced.min(), replaced.max()) == (5, 999)


def test_every_column_is_as_likely_to_be_a_target():
    positions, _, weights = batch_of(random_text()).targets["mlm"]
    rates = np.bincount(positions[weights > 0], minlength=128) / 2000
    assert rates[0] == rates[127] == 0
    np.testing.assert_allclose(rates[1:127], 0.15, atol=0.035)


def test_masks_are_drawn_anew_when_text_comes_round_again():
    batch = batch_of(np.arange(5, 25), rows=200)
    assert len(np.unique(unmasked(batch), axis=0)) == 1
    assert len(np.unique(batch.targets["mlm"].positions, axis=0)) > 170


def test_unknown_tokens_are_never_targets():
    tokens = random_text()
    tokens[::3] = UNK
    _, labels, weights = batch_of(tokens, rows=100).targets["mlm"]
    assert UNK not in labels[weights > 0]


def test_whole_word_masking_takes_all_of_a_word_or_none_at_the_same_rate():
    batch = batch_of(random_text(), rows=300, whole_word=True, mask_mix=(1, 0, 0))
    tokens, masked = unmasked(batch), batch.inputs.token_ids == MASK
    continues = (tokens[:, 1:] >= 500) & (tokens[:, :-1] >= 5)
    whole_rows = batch.inputs.sequence_ids.min(1) == 1
    continues &= whole_rows[:, None]
    np.testing.assert_array_equal(masked[:, 1:][continues], masked[:, :-1][continues])
    assert masked[:, 1:][continues].mean() > 0.1
    assert masked.sum() / (tokens >= 5).sum() == pytest.approx(0.15, abs=0.005)


def test_a_sequence_of_one_long_word_still_gets_targets():
    batch = batch_of(random_text(low=500), rows=20, whole_word=True, mask_mix=(1, 0, 0))
    assert all(MASK in batch.inputs.token_ids[row, columns] for row, columns in sequences(batch))
