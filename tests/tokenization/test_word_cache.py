from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bertjax.tokenization import word_cache
from bertjax.tokenization.mecab import Mecab
from bertjax.tokenization.tokenizer import AddedToken
from bertjax.tokenization.word_cache import WordCache, summed
from tests.helpers import trained_tokenizer

ALPHABET = "abAΣσς ,.=\t\x1f\x85\u00a0\u0301\u0338\u200b中一䷀龍のがé🙂"
PLAIN = trained_tokenizer([ALPHABET, "ab abab"], 100)


def with_added(*tokens):
    return replace(PLAIN, vocabulary=PLAIN.vocabulary + tokens, added=tuple(map(AddedToken, tokens)))


@pytest.mark.parametrize(
    "tokenizer",
    [
        PLAIN,
        replace(PLAIN, strip_accents=True, split_cjk=False, cut_long_words=True),
        replace(PLAIN, mecab=Mecab()),
        with_added("a.b", "中一"),
        with_added("a b"),
    ],
    ids=range(5),
)
@settings(deadline=None, derandomize=True, database=None)
@given(st.lists(st.lists(st.sampled_from([*ALPHABET, "a.b", "a b", "ab" * 30])).map("".join), max_size=5))
def test_tokenizing_each_spelling_once_gives_the_same_ids(tokenizer, texts):
    encoder, expected = WordCache(tokenizer), tokenizer.encode(texts)
    for _ in "new", "known":
        tokens, lengths = encoder.encode(texts)
        assert [ids.tolist() for ids in np.split(tokens, lengths.cumsum())[:-1]] == expected


def test_when_memory_runs_short_common_and_short_spellings_keep_their_counts(monkeypatch):
    monkeypatch.setattr(word_cache, "_HELD_BYTES", 10_000)
    counts = [Counter({"common": 2} | {f"rare{n}-{m}": 1 for m in range(20)}) for n in range(50)]
    total = summed([{"龍": 1}, *counts])
    assert (total["common"], total["龍"]) == (100, 1) and len(total) < 60
