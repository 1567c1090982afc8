"""An embedder: it gives each text a vector, and a query's lies near those of its passages."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bertjax.batch import Inputs, Targets
from bertjax.data.finetuning.examples import Example
from bertjax.data.finetuning.matches import Links, Prompted
from bertjax.model.dropout import Noise
from bertjax.model.embedder import PLAIN, Embedder
from bertjax.model.network import Network
from bertjax.tasks.base import Encoded, Prediction
from bertjax.tasks.embedding import Embedding
from bertjax.tasks.scores import value_scores
from bertjax.tasks.search.pairs import PairTask, is_scored, passages_of
from bertjax.tasks.search.ranking import RANKING_SCORES, Row, of_length_one, ranking_scores, similarities

_SHARPNESS = 20
"""Cosines are multiplied by this for the softmax, as in sentence-transformers."""
_QUERIES_AT_ONCE = 128


@dataclass(frozen=True)
class Embed(PairTask):
    """It reads pairs, but it encodes single texts: examples whose two texts are a prompt and a text."""

    embedder: Embedder = field(default=PLAIN, kw_only=True)
    dimensions: int | None = field(default=None, kw_only=True)
    """How many of a vector's first values are used."""

    head = "embed"

    @property
    def every_token(self) -> bool:
        return False

    def metrics_for(self, examples: list[Example]) -> tuple[str, ...]:
        return ("spearman",) if is_scored(examples[0]) else RANKING_SCORES

    def prompted(self, example: Example) -> list[Prompted]:
        """Its query, and then its passages. The two texts of a scored pair have like roles."""
        if is_scored(example):
            return [(self.embedder.prompt(None), text) for text in example.texts]
        query = self.embedder.query_prompt, example.texts[0]
        return [query, *((self.embedder.passage_prompt, text) for text in passages_of(example))]

    def _embedding(self, prompt: str = "") -> Embedding:
        own = self.embedder
        return Embedding(
            self.config, self.tokenizer, own, own.poolings, (-1,), own.normalize, prompt, self.dimensions
        )

    def encode(self, examples: Sequence[Example], training: bool = False) -> Iterator[Encoded]:
        for prompt, alike in groupby(examples, lambda example: example.texts[0]):
            yield from self._embedding(prompt).encode([Example("", example.texts[1:]) for example in alike])

    def forward(
        self, network: Network, inputs: Inputs, positions: Array, noise: Noise | None = None
    ) -> Array:
        return self._embedding().forward(network, inputs, positions, noise)

    def decode(self, example: Example, encoded: Encoded, outputs: list[np.ndarray]) -> Prediction:
        return {"vector": outputs[0][0].copy()}

    def loss(self, logits: Array, inputs: Inputs, targets: Targets) -> Array:
        """`logits` are the vectors of a whole step. It is summed over the lengths to which they are cut."""
        links: Any = targets.labels
        vectors = logits.reshape(-1, logits.shape[-1])
        links = jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), links)
        losses = [_pair_losses(of_length_one(vectors[:, :cut]), links) for cut in self.cuts]
        return jnp.sum(jnp.stack(losses), 0).reshape(np.shape(targets.weights))

    @property
    def cuts(self) -> tuple[int | None, ...]:
        return None, *self.config.matryoshka

    def to_predict(self, examples: list[Example]) -> list[Example]:
        return [Example("", prompted) for prompted in self._distinct(examples)]

    def _distinct(self, examples: list[Example]) -> list[Prompted]:
        return sorted({prompted for example in examples for prompted in self.prompted(example)})

    def score(self, examples: list[Example], predictions: list[Prediction]) -> dict[str, float]:
        vectors = dict(zip(self._distinct(examples), (found["vector"] for found in predictions), strict=True))
        members = [self.prompted(example) for example in examples]
        if is_scored(examples[0]):
            pairs = of_length_one(np.array([[vectors[text] for text in pair] for pair in members]))
            return value_scores([example.label for example in examples], pairs.prod(1).sum(-1))
        passages = dict.fromkeys(passage for _, *own in members for passage in own)
        numbers = {passage: number for number, passage in enumerate(passages)}
        gains: dict[Prompted, dict[int, float]] = {}
        for query, right, *_ in members:
            gains.setdefault(query, {})[numbers[right]] = 1
        return ranking_scores(
            self.similarities(map(vectors.get, gains), map(vectors.get, passages)), gains.values()
        )

    def similarities(self, queries: Iterable[Any], passages: Iterable[Any]) -> Iterator[Row]:
        """From their vectors."""
        return similarities(np.array(list(queries)), np.array(list(passages)), self.embedder.similarity)


def _pair_losses(vectors: Array, links: Links) -> Array:
    queries = vectors[links.query]
    cosines = (queries * vectors[links.passage]).sum(-1)
    if links.score is not None:
        return (cosines - links.score) ** 2

    @jax.checkpoint  # So that a large step never holds all queries' logits.
    def against_rivals(pair: tuple[Array, Array, Array]) -> Array:
        query, cosine, rivals = pair
        is_rival = jnp.unpackbits(rivals, count=len(vectors)).astype(bool)
        margins = _SHARPNESS * (jnp.matmul(vectors, query, precision="highest") - cosine)
        return jnp.log1p(jnp.where(is_rival, jnp.exp(margins), 0).sum())

    return jax.lax.map(against_rivals, (queries, cosines, links.rivals), batch_size=_QUERIES_AT_ONCE)
