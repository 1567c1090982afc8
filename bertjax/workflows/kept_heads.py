"""Going on from a model's own head, where that does the job of the new task."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bertjax.bert import Bert
from bertjax.config.schema import ModelConfig, TaskConfig
from bertjax.config.settings import InferenceSettings
from bertjax.data.finetuning.examples import Example
from bertjax.data.finetuning.labels import NO_AND_YES, Numbering, folded
from bertjax.system import hosts
from bertjax.tasks.sequence import Regression
from bertjax.weights import Weights, weights_of

_WEIGHT, _BIAS = "heads.sequence.dense.weight", "heads.sequence.dense.bias"
_SAMPLED_EXAMPLES = 256
_TOLERATED_ERROR = 1.25
"""Of a model's values, as a multiple of the error that they would have in the best units."""


class KeptHead(NamedTuple):
    task: TaskConfig
    """In the head's terms: its order of labels, or its units."""
    weights: Weights
    """Of the whole network."""


def kept_head(new: TaskConfig, shape: ModelConfig, start: Bert, training: list[Example]) -> KeptHead | None:
    old, weights = start.task, weights_of(start.network)
    if old is None or (shape.bilstm, shape.features) != (start.config.bilstm, start.config.features):
        return None
    new = replace(new, score_function=old.score_function if old.kind == new.kind else None)
    if new.kind == "rerank":
        return _as_reranker(replace(new, score_function=old.score_function), start)
    if start.gives_one_value:
        if new.kind == "regress":
            return _in_the_labels_units(new, start, training)
        if new.kind == "classify" and tuple(map(folded, new.labels)) in NO_AND_YES:
            # A reranker's score is the logit of "yes", which a softmax over -half and +half of it gives too.
            halves = {name: np.concatenate([-weights[name], weights[name]]) / 2 for name in (_WEIGHT, _BIAS)}
            return KeptHead(new, weights | halves)
    if old.kind != new.kind or (old.labels and not new.labels):
        return None
    numbering = Numbering(old.labels)
    by_number = {numbering.get(label): label for label in new.labels}
    if by_number.keys() != set(range(len(old.labels))):
        return None
    return KeptHead(replace(new, labels=tuple(by_number[n] for n in range(len(old.labels)))), weights)


def _as_reranker(new: TaskConfig, start: Bert) -> KeptHead | None:
    old, weights = start.task, weights_of(start.network)
    assert old
    if old.kind == "classify" and tuple(map(folded, old.labels)) in NO_AND_YES:
        return KeptHead(new, weights | {name: np.diff(weights[name], axis=0) for name in (_WEIGHT, _BIAS)})
    return KeptHead(new, weights) if start.gives_one_value else None


def _in_the_labels_units(new: TaskConfig, start: Bert, training: list[Example]) -> KeptHead | None:
    """A head that gives stars where the labels are shares is scaled to fit, so it ranks as it did."""
    old, weights = start.task, weights_of(start.network)
    assert old
    as_it_is = KeptHead(replace(new, shift=old.shift, scale=old.scale), weights)
    sample = training[:: len(training) // _SAMPLED_EXAMPLES + 1]
    labels = np.array([example.label for example in sample])
    if set(labels) <= {0, 1} and (old.shift, old.scale) == (0, 1):  # A reranker, whose values are logits.
        return as_it_is
    predictor = start.predictor(Regression(old, start.tokenizer), InferenceSettings())
    values = np.array(hosts.on_first(lambda: [found["value"] for found in predictor.predict(sample)]))
    slope = np.cov(values, labels)[0, 1] / values.var(ddof=1) if np.ptp(values) else 0.0
    intercept = labels.mean() - slope * values.mean()
    least_error = np.linalg.norm(slope * values + intercept - labels)
    if np.linalg.norm(values - labels) <= _TOLERATED_ERROR * least_error + 1e-3 * np.linalg.norm(labels):
        return as_it_is
    if slope <= 0:  # It was trained for something else.
        return None
    factor = np.float32(slope * old.scale / new.scale)
    offset = np.float32((intercept + slope * old.shift - new.shift) / new.scale)
    return KeptHead(
        new, weights | {_WEIGHT: factor * weights[_WEIGHT], _BIAS: factor * weights[_BIAS] + offset}
    )
