"""A class or a number for one text or a pair."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from bertjax.batch import Inputs, Targets
from bertjax.config.schema import TaskConfig
from bertjax.config.settings import LabelSettings, TableSettings
from bertjax.data.finetuning.bad_rows import BadRows
from bertjax.data.finetuning.examples import Example
from bertjax.data.finetuning.labels import (
    Numbering,
    class_name,
    class_names,
    folded,
    joined_label,
    label_text,
    marks_of_no_gold,
    with_numbers,
)
from bertjax.data.tables.columns import LABELS, PAIRS, Columns
from bertjax.data.tables.readers import Record
from bertjax.errors import UsageError, require
from bertjax.model.ops.losses import cross_entropy
from bertjax.tasks.base import Encoded, LabelledTask, Parser, Prediction, label_of, softmax, text_of
from bertjax.tasks.scores import class_scores, value_scores


class SequenceTask(LabelledTask):
    """One target for each text or pair. A subclass gives its `target`, `loss`, `decode` and `score`.

    bertjax builds it from its `config`, the model's `tokenizer` and the user's `all_scores`.
    """

    label_names: ClassVar[tuple[str, ...]] = LABELS

    def label(self, record: Record, column: str) -> Any:
        """An example's, from its record. A UsageError makes it a bad row."""
        return class_name(label_of(record, column))

    def parser(self, columns: Columns, settings: TableSettings, labelled: bool) -> Parser:
        texts = self._text_columns(columns, settings)
        if self.config.pair and len(texts) == 1:
            raise columns.error("no pair of texts", " Name them with --text-column and --pair-column.")
        if self.config.pair is False and len(texts) == 2:
            raise columns.error("pairs, and the model reads one text", " Choose one with --text-column.")
        label = self.label_column(columns, settings, *self.label_names) if labelled else None
        require(label not in texts, f"the column {label} cannot be both the text and the label.")

        def parse(place: str, record: Record) -> Example:
            found = tuple([text_of(record, text, labelled) for text in texts])
            return Example(place, found, label and self.label(record, label))

        return parse

    def _text_columns(self, columns: Columns, settings: TableSettings) -> list[str]:
        if settings.pair_column:
            return [self.text_column(columns, settings), columns.named(settings.pair_column)]
        remembered = self.config.text_columns
        if not settings.text_column:
            if remembered and all(remembered) and columns.remembered(*remembered, flag="--text-column"):
                return [columns.named(name) for name in remembered]
            if self.pair_column and columns.remembered(self.pair_column, flag="--pair-column"):
                return [self.text_column(columns, settings), columns.named(self.pair_column)]
            pairs = [pair for pair in PAIRS if columns.has(*pair)]
            for pair in [pair for pair in PAIRS if columns.was_seen(*pair)][:1] + pairs:
                if pair in pairs:
                    return [columns.named(name) for name in pair]
            if self.config.pair is not False and any(
                columns.has(name, "text") for name in ("question", "query")
            ):
                advice = " Name one with --text-column, and any other with --pair-column."
                raise columns.error("what may be one text or a pair", advice)
        return [self.text_column(columns, settings)]

    def learn(self, examples: list[Example]) -> TaskConfig:
        pair = len(examples[0].texts) == 2
        for example in examples:
            if len(example.texts) != 1 + pair:
                raise UsageError(f"{example.place}: pairs and single texts are mixed.")
        return replace(self.config, pair=pair)

    @abstractmethod
    def target(self, example: Example) -> Any:
        """What the head should say: a number or a vector."""

    def encode(self, examples: Sequence[Example], training: bool = False) -> Iterator[Encoded]:
        return self.as_sequences(examples, [self.target(example) if training else 0 for example in examples])


class Classification(SequenceTask):
    metrics: ClassVar[tuple[str, ...]] = "macro_f1", "accuracy", "f1", "matthews"

    def gold(self, examples: list[Example], settings: LabelSettings) -> list[Example]:
        if settings.literal_labels:
            return examples
        labels = {example.label for example in examples}
        if self.config.labels:
            marks = marks_of_no_gold(labels) | marks_of_no_gold(self.config.labels)
            marks = {mark for mark in marks if self.numbering.get(mark) is None}
        else:
            marks, joined = marks_of_no_gold(labels), joined_label(labels)
            for example in (example for example in examples if example.label == joined):
                raise UsageError(
                    f'{example.place}: the label "{joined}" lists several. Use --task multilabel or, if it '
                    "is one class, --literal-labels."
                )
        return [example for example in examples if example.label not in marks]

    def with_final_labels(self, examples: list[Example], bad: BadRows) -> list[Example]:
        return bad.passing(examples, self.target) if self.config.labels else examples

    def learn(self, examples: list[Example]) -> TaskConfig:
        labels = class_names(example.label for example in examples)
        require(
            len(labels) > 1, f'the training data has only one class, "{labels[0]}". It needs two or more.'
        )
        require(
            len(labels) < max(0.9 * len(examples), 50),
            f"the {len(examples):,} training examples have {len(labels):,} different labels. "
            "Check --label-column, or use --task regress for numbers.",
        )
        positive = self.positive(labels, examples) if len(labels) == 2 else None
        return replace(super().learn(examples), labels=labels, positive=positive)

    def positive(self, labels: Sequence[str], examples: list[Example]) -> str:
        """Of two classes the second, unless it is so common that always saying it would score well."""
        numbering = Numbering(labels)
        counts = Counter(numbering.get(example.label) for example in examples)
        return labels[0] if counts[1] > 2 * counts[0] > 0 else labels[1]

    def needs(self, example: Example) -> Iterable[Hashable]:
        return [folded(example.label)]

    def target(self, example: Example) -> int:
        return self.numbering.of(example.label, example)

    def loss(self, logits: Array, inputs: Inputs, targets: Targets) -> Array:
        return cross_entropy(logits, jnp.int32(targets.labels))

    def decode(self, example: Example, encoded: Encoded, outputs: list[np.ndarray]) -> Prediction:
        logits, labels = outputs[0][0], self.config.labels
        scores, best = softmax(logits), logits.argmax()
        listed = {"scores": dict(zip(labels, scores.tolist(), strict=True))} if self.all_scores else {}
        return {"label": labels[best], "score": float(scores[best]), **listed}

    def score(self, examples: list[Example], predictions: list[Prediction]) -> dict[str, float]:
        guesses = [self.numbering.get(prediction["label"]) for prediction in predictions]
        labels, truth = self.config.labels, [self.target(example) for example in examples]
        positive = self.config.positive or (self.positive(labels, examples) if len(labels) == 2 else None)
        return class_scores(
            truth, np.array(guesses), len(labels), labels.index(positive) if positive else None
        )


class Regression(SequenceTask):
    metrics: ClassVar[tuple[str, ...]] = "pearson", "spearman", "rmse"
    label_names = "label labels score value target", "rating stars similarity similarity_score"

    def label(self, record: Record, column: str) -> Any:
        return label_text(label_of(record, column))

    def with_final_labels(self, examples: list[Example], bad: BadRows) -> list[Example]:
        require(self.outputs == 1, f"this model gives {self.outputs} values, and bertjax scores only one.")
        return with_numbers(examples, bad)

    def learn(self, examples: list[Example]) -> TaskConfig:
        # A new head's outputs are near 0 and move slowly. It would never reach prices or years as they are.
        values = np.array([example.label for example in examples])
        require(np.ptp(values), f"every training example has the value {values[0]:g}.")
        return replace(super().learn(examples), shift=values.mean(), scale=values.std())

    def target(self, example: Example) -> float:
        return (example.label - self.config.shift) / self.config.scale

    def loss(self, logits: Array, inputs: Inputs, targets: Targets) -> Array:
        return (logits[..., 0] - targets.labels) ** 2

    def decode(self, example: Example, encoded: Encoded, outputs: list[np.ndarray]) -> Prediction:
        values = [self.config.shift + self.config.scale * output for output in outputs[0][0].tolist()]
        return {"value": values[0]} if len(values) == 1 else {"values": values}

    def score(self, examples: list[Example], predictions: list[Prediction]) -> dict[str, float]:
        return value_scores(
            [example.label for example in examples], [prediction["value"] for prediction in predictions]
        )
