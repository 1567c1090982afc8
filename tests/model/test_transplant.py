from dataclasses import replace

import numpy as np
import pytest

import bertjax as bj
from bertjax.model.transplant import old_pieces, with_layers, with_vocabulary
from bertjax.tokenization.tokenizer import Specials
from tests.helpers import toy_tokenizer, toy_tokenizer_of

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


@pytest.mark.parametrize(
    ("old", "sources"), [(7, [0, 1, 2, 0, 1, 2, 3, 4, 5, 3, 4, 5, 6]), (2, [0, 1, 1, 0, 1])]
)
def test_copies_of_global_layers_are_global_and_those_of_local_ones_local(old, sources):
    weights = {f"encoder.layers.{layer}.up.kernel": layer for layer in range(old)}
    expected = {f"encoder.layers.{layer}.up.kernel": source for layer, source in enumerate(sources)}
    assert with_layers(weights, old, len(sources), period=3) == expected


def test_tokens_move_between_wordpiece_and_bytes_without_an_unknown_token():
    words, with_unknown = bj.Tokenizer((*toy_tokenizer().vocabulary, "0")), toy_tokenizer_of("bpe")
    of_bytes = replace(with_unknown, specials=with_unknown.specials._replace(unk=""))
    to_bytes, to_words = old_pieces(words, of_bytes), old_pieces(of_bytes, words)
    for theirs, ours in ("Ġbada", "bada"), ("x", "##x"), ("<mask>", "[MASK]"):
        assert to_bytes[of_bytes.ids[theirs]] == [words.ids[ours]]
        assert to_words[words.ids[ours]] == [of_bytes.ids[theirs]]
    assert to_words[words.ids["[UNK]"]] == [] and [words.ids["[UNK]"]] not in to_bytes
    # The first byte of a character is not the replacement character, which is how it is shown.
    assert old_pieces(toy_tokenizer_of("unigram", added=("\ufffd",)), of_bytes)[of_bytes.ids["Ã"]] == []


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


@pytest.mark.parametrize(
    ("old", "new", "period", "kept"), [(6, 3, 1, [0, 3, 5]), (22, 5, 3, [0, 1, 2, 21, 19])]
)
def test_spread_layers_reach_the_top_and_keep_their_kind(old, new, period, kept):
    moved = with_layers({f"encoder.layers.{n}.x": n for n in range(old)}, old, new, period, spread=True)
    assert [moved[f"encoder.layers.{n}.x"] for n in range(new)] == kept
