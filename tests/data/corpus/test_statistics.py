import numpy as np
import pytest

from bertjax.data.corpus import statistics
from bertjax.data.corpus.prepared import Split
from tests.helpers import numbered_split


def every_other_document(lengths):
    whole, _ = numbered_split([[length] for length in lengths])
    split = Split(whole.tokens, whole.sentences, whole.documents[::2])
    return split, np.concatenate([split.document(n) for n in range(len(split.documents))])


def test_a_small_corpus_is_sampled_whole_and_without_its_held_out_part():
    split, own = every_other_document([3, 900, 1, 2, 2500, 7, 40])
    np.testing.assert_array_equal(statistics.sample_text(split), own)


def test_a_large_corpus_of_short_documents_is_sampled_evenly(monkeypatch):
    monkeypatch.setattr(statistics, "_RUNS", 4)
    split, own = every_other_document([5] * 8000)
    runs = [own[start : start + 1024] for start in range(0, 20_000, 5000)]
    np.testing.assert_array_equal(statistics.sample_text(split), np.concatenate(runs))


def test_words_of_a_kind_get_like_vectors():
    rng = np.random.default_rng(0)
    # Eight kinds of twelve words each, which follow one another in a cycle. Four more never occur.
    text = np.arange(50_000) % 8 * 12 + rng.integers(0, 12, 50_000)
    vectors = statistics.word_vectors(text, 100, 7, rng)
    likeness, kinds = (vectors @ vectors.T)[:96, :96], np.arange(96) // 12
    assert likeness[kinds[:, None] == kinds].min() > 0.9 > 0.6 > likeness[kinds[:, None] != kinds].max()


@pytest.mark.parametrize(("tokens", "vocab_size", "width"), [(1, 6, 24), (2, 300, 24), (500, 9, 700)])
def test_every_token_gets_a_vector_of_its_own_however_little_there_is_to_count(tokens, vocab_size, width):
    rng = np.random.default_rng(0)
    vectors = statistics.word_vectors(rng.integers(5, vocab_size, tokens), vocab_size, width, rng)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, 1e-5)
    assert np.triu(vectors @ vectors.T, 1).max() < 0.999
