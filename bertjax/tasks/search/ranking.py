"""How well passages are ranked, in memory that does not grow with queries times passages."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

RANKING_SCORES = "ndcg_at_10", "mrr_at_10", "recall_at_1"
_DEPTH = 10
_SIMILARITIES_AT_ONCE = 2**24
_DISTANCES = {"euclidean": "euclidean", "manhattan": "cityblock"}
"""sentence-transformers' names, and SciPy's."""
Row = Float[np.ndarray, " passages"]


def similarities(queries: Any, passages: Any, kind: str) -> Iterator[Row]:
    """Of each query's vector to every passage's. For `dot`, they may be sparse."""
    if kind == "cosine":
        queries, passages = of_length_one(queries), of_length_one(passages)
    block, transposed = max(_SIMILARITIES_AT_ONCE // passages.shape[0], 1), passages.T
    for start in range(0, queries.shape[0], block):
        some = queries[start : start + block]
        if kind in _DISTANCES:
            from scipy.spatial.distance import cdist

            yield from -cdist(some, passages, _DISTANCES[kind])
        else:
            products = some @ transposed
            yield from products if isinstance(products, np.ndarray) else products.toarray()


def of_length_one(vectors: Any) -> Any:
    """For NumPy's arrays or JAX's. A zero vector stays zero, and has a gradient."""
    return vectors / (vectors**2).sum(-1, keepdims=True).clip(1e-24) ** 0.5


def ranking_scores(rows: Iterable[Row], gains: Iterable[Mapping[int, float]]) -> dict[str, float]:
    """Means over the queries. Each has its passages' scores, and the right ones' gains by their place."""
    scores = [_of_one_query(row, right) for row, right in zip(rows, gains, strict=True) if right]
    return dict(zip(RANKING_SCORES, np.mean(scores, 0).tolist(), strict=True))


def _of_one_query(row: Row, right: Mapping[int, float]) -> tuple[float, float, float]:
    """A tie counts against the model, or one that scores all alike could be perfect."""
    gains, scores = np.array(list(right.values())), row[list(right)]
    best = np.lexsort((gains, -scores))[:_DEPTH]
    wrong_ahead = [
        np.count_nonzero(row >= score) - np.count_nonzero(scores >= score) for score in scores[best]
    ]
    ranks = np.arange(1, len(best) + 1) + wrong_ahead
    gained = (gains[best] / np.log2(ranks + 1))[ranks <= _DEPTH].sum()
    ideal = (np.sort(gains)[::-1][:_DEPTH] / np.log2(np.arange(len(best)) + 2)).sum()
    return gained / ideal, (ranks[0] <= _DEPTH) / ranks[0], (ranks[0] == 1) / len(gains)
