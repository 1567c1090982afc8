"""Going on from a model's own head, where that does the job of the new task."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bertjax.bert import Bert
from bertjax.config import ModelConfig, TaskConfig
from bertjax.data.labels import Numbering, folded
from bertjax.weights import Weights, weights_of

_NO_AND_YES = ("0", "1"), ("false", "true"), ("no", "yes"), ("irrelevant", "relevant"), ("-1", "1")
_WEIGHT, _BIAS = "heads.sequence.dense.weight", "heads.sequence.dense.bias"


class KeptHead(NamedTuple):
    task: TaskConfig
    """In the head's terms: its order of labels, or its units."""
    weights: Weights
    """Of the whole network."""


def kept_head(new: TaskConfig, shape: ModelConfig, start: Bert) -> KeptHead | None:
    old, weights = start.task, weights_of(start.network)
    if old is None or (shape.bilstm, shape.features) != (start.config.bilstm, start.config.features):
        return None
    new = replace(new, score_function=old.score_function if old.kind == new.kind else None)
    if old.kind == "regress" and start.config.outputs == 1:
        if new.kind == "regress":
            # Values of another sort get their own units, in which the head still ranks as it did.
            similar = abs(old.shift - new.shift) < 2 * old.scale and 0.05 < new.scale / old.scale < 5
            return KeptHead(replace(new, shift=old.shift, scale=old.scale) if similar else new, weights)
        if new.kind == "classify" and tuple(map(folded, new.labels)) in _NO_AND_YES:
            # A reranker's score is the logit of "yes", which a softmax over -half and +half of it gives too.
            halves = {name: np.concatenate([-weights[name], weights[name]]) / 2 for name in (_WEIGHT, _BIAS)}
            return KeptHead(new, weights | halves)
    if old.kind != new.kind or (old.labels and not new.labels):
        return None
    numbering = Numbering(old.labels)
    by_number = {numbering.get(each): each for each in new.labels}
    if by_number.keys() != set(range(len(old.labels))):
        return None
    return KeptHead(replace(new, labels=tuple(by_number[n] for n in range(len(old.labels)))), weights)
