import numpy as np
import pytest

import bertjax as bj
from bertjax.model.transplant import old_pieces, with_layers, with_vocabulary
from bertjax.tokenization.tokenizer import Specials

OLD = bj.Tokenizer((*Specials(), "0", "play", "##ing", "##s", "ing", "##play", "."))
NEW = bj.Tokenizer(("playing", "##ings", "ing", "##play", ".", "ж", "щ", *reversed(Specials())))


@pytest.mark.parametrize(
    ("layers", "sources"),
    [(2, [0, 1]), (11, range(11)), (22, np.repeat(range(11), 2)), (12, [0, *range(11)])],
)
def test_fewer_layers_are_the_lowest_and_more_repeat_in_place(layers, sources):
    weights = {f"encoder.layers.{layer}.up.bias": layer for layer in range(11)} | {"encoder.pooler.bias": -1}
    expected = {f"encoder.layers.{layer}.up.bias": source for layer, source in enumerate(sources)}
    assert with_layers(weights, 11, layers) == expected | {"encoder.pooler.bias": -1}


def test_a_new_token_is_spelt_with_old_pieces_that_start_or_continue_a_word_as_it_does():
    spelt = [[OLD.vocabulary[piece] for piece in pieces] for pieces in old_pieces(OLD, NEW)]
    assert spelt[:7] == [["play", "##ing"], ["##ing", "##s"], ["ing"], ["##play"], ["."], [], []]
    assert spelt[7:] == [[special] for special in reversed(Specials())]


def test_shared_tokens_keep_their_vectors_and_unknown_ones_differ():
    rng = np.random.default_rng(0)
    table, bias = rng.standard_normal((len(OLD), 4), np.float32), np.arange(len(OLD), dtype=np.float32)
    weights = {"table": table, "heads.mlm.bias": bias}
    moved = with_vocabulary(weights, "table", OLD, NEW, lambda width: rng.random((len(NEW), width)))
    np.testing.assert_array_equal(moved["table"][NEW.ids["ing"]], table[OLD.ids["ing"]])
    np.testing.assert_allclose(moved["table"][0], (table[OLD.ids["play"]] + table[OLD.ids["##ing"]]) / 2)
    assert moved["heads.mlm.bias"][0] == (OLD.ids["play"] + OLD.ids["##ing"]) / 2
    assert len(np.unique(moved["table"], axis=0)) == len(NEW)
