"""Any number of labels for one text or a pair. Each is a yes or a no of its own."""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import optax
from jax import Array

from bertjax.batch import Inputs, Targets
from bertjax.config import TaskConfig
from bertjax.data.bad_rows import BadRows
from bertjax.data.examples import Example
from bertjax.data.labels import class_names, folded, label_parts
from bertjax.data.tables import Record
from bertjax.errors import require
from bertjax.tasks.base import Encoded, Prediction, label_of, sigmoid
from bertjax.tasks.metrics import label_set_scores
from bertjax.tasks.sequence import SequenceTask

_THRESHOLD = 0.5


class Multilabel(SequenceTask):
    """An example's label is a tuple of names."""

    metrics = "macro_f1", "micro_f1"

    def label(self, record: Record, column: str) -> Any:
        empty = isinstance(record.get(column), str) and not record[column].strip()
        return () if empty else tuple(label_parts(label_of(record, column)))

    def with_final_labels(self, examples: list[Example], bad: BadRows) -> list[Example]:
        lengths, values = {len(each.label) for each in examples}, {v for each in examples for v in each.label}
        if len(lengths) == 1 and max(lengths) > 1 and values <= {"0", "1"}:  # A 0 or a 1 for each label.
            known = self.config.labels
            names = known if len(known) == max(lengths) else [str(n) for n in range(max(lengths))]
            examples = [
                each._replace(
                    label=tuple(name for name, on in zip(names, each.label, strict=True) if on == "1")
                )
                for each in examples
            ]
        return bad.passing(examples, self.target) if self.config.labels else examples

    def learn(self, examples: list[Example]) -> TaskConfig:
        labels = class_names(name for each in examples for name in each.label)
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
        guesses = [[name in each["labels"] for name in self.config.labels] for each in predictions]
        return label_set_scores(np.array([self.target(each) for each in examples]), np.array(guesses))
