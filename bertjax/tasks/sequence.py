"""A class or a number for one text or a pair."""

from abc import abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from bertjax.batch import Inputs, Targets
from bertjax.config import TaskConfig
from bertjax.data.columns import LABELS, Columns
from bertjax.data.examples import Example
from bertjax.data.labels import class_name, class_names, label_text, with_numbers
from bertjax.data.tables import Record
from bertjax.data.units import Unit
from bertjax.errors import UsageError, require
from bertjax.settings import TableSettings
from bertjax.tasks.base import Encoded, LabelledTask, Parser, Prediction, label_of, softmax, text_of
from bertjax.tasks.losses import cross_entropy
from bertjax.tasks.metrics import class_scores, value_scores

_PAIRS = [
    ("text", "text_pair"),
    *((f"{each}1", f"{each}2") for each in ("text", "sentence", "question", "sent")),
    *((f"{each}_a", f"{each}_b") for each in ("text", "sentence")),
    ("premise", "hypothesis"),
    ("#1 String", "#2 String"),
    *((a, b) for a in ("question", "query") for b in ("sentence", "passage", "document")),
]


class SequenceTask(LabelledTask):
    label_names: ClassVar[tuple[str, ...]] = LABELS
    as_label = staticmethod(class_name)

    def parser(self, columns: Columns, settings: TableSettings, labelled: bool) -> Parser:
        texts = self._text_columns(columns, settings)
        if self.config.pair and len(texts) == 1:
            raise columns.error("no pair of texts", " Name them with --text-column and --pair-column.")
        if self.config.pair is False and len(texts) == 2:
            raise columns.error("pairs, and the model reads one text", " Choose one with --text-column.")
        label = self.label_column(columns, settings, *self.label_names) if labelled else None
        require(label not in texts, f"the column {label} cannot be both the text and the label.")

        def parse(place: str, record: Record) -> Example:
            found = tuple([text_of(record, each, labelled) for each in texts])
            return Example(place, found, label and self.as_label(label_of(record, label)))

        return parse

    def _text_columns(self, columns: Columns, settings: TableSettings) -> list[str]:
        if settings.pair_column:
            return [self.text_column(columns, settings), columns.named(settings.pair_column)]
        remembered = self.config.text_columns
        if not settings.text_column and not (len(remembered) == 1 and columns.has(*remembered)):
            for pair in [remembered, *_PAIRS]:
                if len(pair) == 2 and columns.has(*pair):
                    return [columns.named(each) for each in pair]
            if self.config.pair is not False and any(
                columns.has(each, "text") for each in ("question", "query")
            ):
                advice = " Name one with --text-column, and any other with --pair-column."
                raise columns.error("what may be one text or a pair", advice)
        return [self.text_column(columns, settings)]

    def learn(self, examples: list[Example]) -> TaskConfig:
        pair = len(examples[0].texts) == 2
        for each in examples:
            if len(each.texts) != 1 + pair:
                raise UsageError(f"{each.place}: pairs and single texts are mixed.")
        return replace(self.config, pair=pair)

    @abstractmethod
    def target(self, example: Example) -> float:
        """What the head should say."""

    def encode(self, examples: Sequence[Example], training: bool = False) -> Iterator[Encoded]:
        pieces = iter(self.tokenizer.encode([text for each in examples for text in each.texts]))
        for example in examples:
            ids, parts, cut = self.cut_sequence(*[next(pieces) for _ in example.texts])
            yield Encoded([Unit(ids, parts, (0,), (self.target(example) if training else 0,), (1,))], cut)


class Classification(SequenceTask):
    metrics: ClassVar[tuple[str, ...]] = "accuracy", "f1", "macro_f1", "matthews"

    def learn(self, examples: list[Example]) -> TaskConfig:
        labels = class_names(each.label for each in examples)
        require(
            len(labels) > 1, f'the training data has only one class, "{labels[0]}". It needs two or more.'
        )
        require(
            len(labels) < max(0.9 * len(examples), 50),
            f"the {len(examples):,} training examples have {len(labels):,} different labels. "
            "Check --label-column, or use --task regress for numbers.",
        )
        return replace(super().learn(examples), labels=labels)

    def needs(self, example: Example) -> Iterable[Hashable]:
        return [example.label.casefold()]

    def check(self, examples: list[Example]) -> None:
        for each in examples:
            self.target(each)

    def target(self, example: Example) -> int:
        return self.numbering.of(example.label, example)

    def loss(self, logits: Array, inputs: Inputs, targets: Targets) -> Array:
        return cross_entropy(logits, jnp.int32(targets.labels))

    def decode(self, example: Example, encoded: Encoded, outputs: list[np.ndarray]) -> Prediction:
        logits, labels = outputs[0][0], self.config.labels
        scores = np.exp(-np.logaddexp(0, -logits)) if self.config.multi_label else softmax(logits)
        best = logits.argmax()
        listed = {"scores": dict(zip(labels, scores.tolist(), strict=True))} if self.all_scores else {}
        return {"label": labels[best], "score": float(scores[best]), **listed}

    def score(self, examples: list[Example], predictions: list[Prediction]) -> dict[str, float]:
        guesses = [self.numbering.get(each["label"]) for each in predictions]
        return class_scores([self.target(each) for each in examples], np.array(guesses), self.outputs)


class Regression(SequenceTask):
    metrics: ClassVar[tuple[str, ...]] = "pearson", "spearman", "rmse"
    label_names = "label labels score value target", "rating stars similarity similarity_score"
    as_label = staticmethod(label_text)

    def read_labelled(self, data: object, settings: TableSettings) -> list[Example]:
        return with_numbers(super().read_labelled(data, settings))

    def learn(self, examples: list[Example]) -> TaskConfig:
        # A new head's outputs are near 0 and move slowly. It would never reach prices or years as they are.
        values = np.array([each.label for each in examples])
        require(np.ptp(values), f"every training example has the value {values[0]:g}.")
        return replace(super().learn(examples), shift=values.mean(), scale=values.std())

    def target(self, example: Example) -> float:
        return (example.label - self.config.shift) / self.config.scale

    def loss(self, logits: Array, inputs: Inputs, targets: Targets) -> Array:
        return (logits[..., 0] - targets.labels) ** 2

    def decode(self, example: Example, encoded: Encoded, outputs: list[np.ndarray]) -> Prediction:
        return {"value": self.config.shift + self.config.scale * outputs[0].item()}

    def score(self, examples: list[Example], predictions: list[Prediction]) -> dict[str, float]:
        return value_scores([each.label for each in examples], [each["value"] for each in predictions])
