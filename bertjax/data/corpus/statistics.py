"""What counting alone says about a corpus's tokens."""

from functools import cached_property

import numpy as np
from jaxtyping import Float, Int

from bertjax.data.corpus.prepared import Split
from bertjax.rounding import divide_up

_RUNS, _RUN = 2**13, 2**10
_MOST_COMPONENTS = 256
_LIKE_TOKENS, _WELL_KNOWN_TOKENS = 32, 3000


class Statistics:
    """Of a sample of the split, which is read only when one is asked for."""

    def __init__(self, split: Split, vocab_size: int) -> None:
        self._split, self._vocab_size = split, vocab_size

    @cached_property
    def _text(self) -> np.ndarray:
        return sample_text(self._split)

    @cached_property
    def tokens(self) -> np.ndarray:
        return token_counts(self._text, self._vocab_size)

    def word_vectors(self, width: int, rng: np.random.Generator) -> np.ndarray:
        return word_vectors(self._text, self._vocab_size, width, rng)

    @cached_property
    def like_tokens(self) -> Int[np.ndarray, "vocabulary like"]:
        """For each token, other well-known ones that have like neighbours, the most alike first."""
        vectors = self.word_vectors(64, np.random.default_rng(0))
        known = np.argsort(-self.tokens, kind="stable")[: min(_WELL_KNOWN_TOKENS, (self.tokens > 1).sum())]
        like = []
        for tokens in np.array_split(np.arange(len(vectors)), divide_up(len(vectors), 1024)):
            likeness = np.where(tokens[:, None] == known, -1, vectors[tokens] @ vectors[known].T)
            like.append(known[np.argsort(-likeness)[:, :_LIKE_TOKENS]])
        return np.concatenate(like)

    @cached_property
    def full_stop(self) -> int:
        """The token with which most documents end."""
        ends = self._split.sentences[self._split.documents[:_RUNS, 1]]
        return int(np.bincount(self._split.tokens[ends - 1]).argmax())

    @cached_property
    def before_full_stop(self) -> Float[np.ndarray, " vocabulary"]:
        """The share of each token's uses. A rare token gets the benefit of the doubt."""
        before = self._text[:-1][self._text[1:] == self.full_stop]
        return (np.bincount(before, minlength=self._vocab_size) + 0.15) / (self.tokens + 1)


def sample_text(split: Split) -> Int[np.ndarray, " tokens"]:
    """Up to 8 million tokens, in runs that are spread evenly over the split."""
    ends = split.lengths().cumsum()
    starts = np.arange(0, ends[-1], max(_RUN, divide_up(ends[-1], _RUNS)))
    places = (starts[:, None] + np.arange(_RUN)).ravel()
    places = places[: np.searchsorted(places, ends[-1])]
    # Held-out documents lie between the split's own.
    places += (split.sentences[split.documents[:, 1]] - ends)[np.searchsorted(ends, places, "right")]
    return split.tokens[places]


def token_counts(text: Int[np.ndarray, " tokens"], vocab_size: int) -> Int[np.ndarray, " vocabulary"]:
    """One more than it has, so that no token is impossible."""
    return np.bincount(text, minlength=vocab_size) + 1


def word_vectors(
    text: Int[np.ndarray, " tokens"], vocab_size: int, width: int, rng: np.random.Generator
) -> Float[np.ndarray, "vocabulary width"]:
    """Of length 1. Tokens get like vectors if they have like neighbours to the left and to the right.

    They are the leading singular vectors of the neighbours' mutual information (Levy and Goldberg 2014).
    """
    from scipy import sparse

    counts = token_counts(text, vocab_size).astype(float)
    pairs, seen = np.unique(text[:-1].astype(np.int64) * vocab_size + text[1:], return_counts=True)
    left, right = np.divmod(pairs, vocab_size)
    # A pair that was seen only a few times says little.
    values = np.log1p(seen * len(text) / (counts[left] * counts[right])) * np.sqrt(np.minimum(seen / 10, 1))
    followers = sparse.csr_array((values.astype(np.float32), (left, right)), (vocab_size, vocab_size))
    contexts = sparse.hstack([followers, followers.T], "csr")

    rank = min(width, _MOST_COMPONENTS, vocab_size - 1)
    basis = rng.standard_normal((vocab_size, rank + 17), np.float32)
    for _ in range(3):
        basis = np.linalg.qr(contexts @ (contexts.T @ basis))[0]
    projected = contexts.T @ basis
    # The first component only says how common a token is.
    components = basis @ np.linalg.eigh(projected.T @ projected)[1][:, ::-1][:, 1 : rank + 1]
    vectors = components @ np.linalg.qr(rng.standard_normal((width, rank), np.float32))[0].T
    vectors[counts == 1] = 0
    # The noise tells apart tokens with the same neighbours, and is all that an unseen token has.
    return _unit(_unit(vectors) + 0.14 * _unit(rng.standard_normal(vectors.shape, np.float32)))


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)
