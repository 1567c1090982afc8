"""A cross-encoder: it reads a query with a passage, and gives the logit that the passage is right."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import optax
from jax import Array

from bertjax.batch import Inputs, Targets
from bertjax.data.finetuning.examples import Example
from bertjax.tasks.base import Encoded, Prediction, sigmoid
from bertjax.tasks.scores import value_scores
from bertjax.tasks.search.pairs import PairTask, is_scored
from bertjax.tasks.search.ranking import RANKING_SCORES, ranking_scores


class Rerank(PairTask):
    """It is trained and scored on pairs with scores, as `judged_pairs` makes them."""

    def metrics_for(self, examples: list[Example]) -> tuple[str, ...]:
        """A ranking needs queries whose passages differ in their scores."""
        ranked = not is_scored(examples[0]) or 2 * sum(map(len, _rankable(examples))) >= len(examples)
        return RANKING_SCORES if ranked else ("spearman",)

    def encode(self, examples: Sequence[Example], training: bool = False) -> Iterator[Encoded]:
        return self.as_sequences(examples, [self.share(example) if training else 0 for example in examples])

    def loss(self, logits: Array, inputs: Inputs, targets: Targets) -> Array:
        return optax.sigmoid_binary_cross_entropy(logits[..., 0], targets.labels)

    def decode(self, example: Example, encoded: Encoded, outputs: list[np.ndarray]) -> Prediction:
        """The `score` is what sentence-transformers makes of the `value`."""
        value = float(outputs[0][0, 0])
        squashed = (self.config.score_function or "Sigmoid").endswith("Sigmoid")
        return {"score": float(sigmoid(np.float64(value))) if squashed else value, "value": value}

    def score(self, examples: list[Example], predictions: list[Prediction]) -> dict[str, float]:
        values = np.array([prediction["value"] for prediction in predictions])
        labels = np.array([example.label for example in examples])
        if self.metrics_for(examples) != RANKING_SCORES:
            return value_scores(labels, values)
        queries, gains = _rankable(examples), labels - labels.min()
        return ranking_scores(
            (values[numbers] for numbers in queries),
            ({place: gains[n] for place, n in enumerate(numbers) if gains[n]} for numbers in queries),
        )


def _rankable(examples: list[Example]) -> list[list[int]]:
    """The numbers of each query's pairs, unless all have one score."""
    by_query = defaultdict(list)
    for number, example in enumerate(examples):
        by_query[example.texts[0]].append(number)
    return [numbers for numbers in by_query.values() if len({examples[n].label for n in numbers}) > 1]
