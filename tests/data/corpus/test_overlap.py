"""Held-out text that is also part of the training text."""

import random

import pytest

import bertjax as bj
from tests.helpers import texts, toy_sentence


def sentences(count, low, high, seed=0):
    rng = random.Random(seed)
    return [f"{toy_sentence(rng, low, high)}." for _ in range(count)]


def prepared(tmp_path, train, valid=None, **settings):
    (tmp_path / "all.txt").write_text("\n".join(train))
    (tmp_path / "valid.txt").write_text("\n".join(valid or ()))
    held = valid and tmp_path / "valid.txt"
    return bj.prepare(tmp_path / "all.txt", valid=held, out=tmp_path / "corpus", **settings)


@pytest.mark.parametrize("held", [slice(30, 40), slice(0, 10), slice(3, None, 7)])
def test_lines_that_are_held_out_are_not_trained_on_and_all_others_are(tmp_path, messages, held):
    lines = sentences(40, 4, 25)
    corpus = prepared(tmp_path, lines, [line.upper() for line in lines[held]])
    assert " ".join(texts(corpus)) == " ".join(line for line in lines if line not in lines[held])
    assert corpus.summary["copied_tokens"] == corpus.summary["valid_tokens"]
    assert corpus.summary["documents"] == 1 and "tokens that repeat held-out text" in messages()


def test_a_commonplace_is_trained_on_though_the_held_out_text_has_it_too(tmp_path):
    train = [line for sentence in sentences(5, 9, 9) for line in (sentence, "Bada.")]
    assert prepared(tmp_path, train, ["Bada.", *sentences(3, 9, 9, 1)]).summary["copied_tokens"] == 0


def test_a_passage_is_found_though_its_sentences_are_cut_elsewhere(tmp_path):
    words = toy_sentence(random.Random(0), 900, 900).split()
    train = [" ".join(words[n : n + 9]) for n in range(0, 900, 9)]
    trained = " ".join(texts(prepared(tmp_path, train, [" ".join(words[300:500])], format="bert")))
    assert not any(" ".join(words[n : n + 16]) in trained for n in range(300, 484))
    assert " ".join(words[:280]) in trained and " ".join(words[520:]) in trained


def test_chapters_beside_their_book_are_not_held_out_while_the_book_is_trained_on(tmp_path):
    chapters = [" ".join(sentences(4, 16, 20, seed)) for seed in range(60)]
    corpus = bj.prepare([*chapters, "\n".join(chapters)], out=tmp_path)
    held, trained = texts(corpus, corpus.valid), " ".join(texts(corpus))
    assert held and [chapter for chapter in chapters if chapter not in trained] == held


def test_what_was_left_out_stays_out_when_corpora_are_joined(tmp_path):
    lines = sentences(40, 4, 25)
    first = prepared(tmp_path, lines, lines[10:20])
    joined = bj.prepare([first, first], out=tmp_path / "joined")
    assert (texts(joined), texts(joined, joined.valid)) == (texts(first), texts(first, first.valid))
