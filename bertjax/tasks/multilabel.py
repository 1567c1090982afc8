"""Any number of labels for one text or a pair. Each is a yes or a no of its own."""

import statistics
from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import optax
from jax import Array

from bertjax.batch import Inputs, Targets
from bertjax.config.schema import TaskConfig
from bertjax.data.finetuning.bad_rows import BadRows
from bertjax.data.finetuning.examples import Example
from bertjax.data.finetuning.labels import class_names, folded, label_parts
from bertjax.data.tables.readers import Record
from bertjax.errors import require
from bertjax.tasks.base import Encoded, Prediction, label_of, sigmoid
from bertjax.tasks.scores import label_set_scores
from bertjax.tasks.sequence import SequenceTask

_THRESHOLD = 0.5
_INDICATORS = {"0": False, "1": True, "False": False, "True": True}


class Multilabel(SequenceTask):
    """An example's label is a tuple of names."""

    metrics = "macro_f1", "micro_f1"

    def label(self, record: Record, column: str) -> Any:
        empty = isinstance(record.get(column), str) and not record[column].strip()
        return () if empty else tuple(label_parts(label_of(record, column)))

    def with_final_labels(self, examples: list[Example], bad: BadRows) -> list[Example]:
        lengths = [len(example.label) for example in examples if _is_indicators(example.label)]
        if 2 * len(lengths) > len(examples):
            count, known = statistics.mode(lengths), self.config.labels
            names = known if len(known) == count else tuple(map(str, range(count)))
            examples = bad.sifted(examples, partial(_indicated, names))
        return bad.passing(examples, self.target) if self.config.labels else examples

    def learn(self, examples: list[Example]) -> TaskConfig:
        labels = class_names(name for example in examples for name in example.label)
        require(labels, "no training example has a label.")
        return replace(super().learn(examples), labels=labels)

    def needs(self, example: Example) -> Iterable[Hashable]:
        return map(folded, example.label)

    def target(self, example: Example) -> np.ndarray:
        wanted = np.zeros(self.outputs, bool)
        wanted[[self.numbering.of(name, example) for name in example.label]] = True
        return wanted

    def loss(self, logits: Array, inputs: Inputs, targets: Targets) -> Array:
        return optax.sigmoid_binary_cross_entropy(logits, targets.labels).mean(-1)

    def decode(self, example: Example, encoded: Encoded, outputs: list[np.ndarray]) -> Prediction:
        scores = dict(zip(self.config.labels, sigmoid(outputs[0][0]).tolist(), strict=True))
        best = max(scores, key=scores.__getitem__)
        found = {"labels": [name for name, score in scores.items() if score > _THRESHOLD]}
        return (
            found | {"label": best, "score": scores[best]} | ({"scores": scores} if self.all_scores else {})
        )

    def score(self, examples: list[Example], predictions: list[Prediction]) -> dict[str, float]:
        guesses = [
            [name in prediction["labels"] for name in self.config.labels] for prediction in predictions
        ]
        return label_set_scores(np.array([self.target(example) for example in examples]), np.array(guesses))


def _is_indicators(parts: tuple[str, ...]) -> bool:
    """Is it a 0 or a 1 for each label?"""
    return len(parts) > 1 and set(parts) <= _INDICATORS.keys()


def _indicated(names: tuple[str, ...], example: Example) -> Example:
    require(
        _is_indicators(example.label) and len(example.label) == len(names),
        f"{example.place}: expected a 0 or a 1 for each of {len(names)} labels, as in the other rows.",
    )
    parts = zip(names, example.label, strict=True)
    return example._replace(label=tuple(name for name, part in parts if _INDICATORS[part]))
