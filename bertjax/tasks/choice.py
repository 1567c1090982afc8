"""Multiple choice: the context is read once with each choice, and the choices compete in a softmax."""

import re
import string
from collections.abc import Iterator, Sequence
from itertools import accumulate

import jax.numpy as jnp
import numpy as np
from jax import Array

from bertjax.batch import Inputs, Targets
from bertjax.data.columns import Columns
from bertjax.data.examples import Example, as_list, as_text
from bertjax.data.labels import class_name
from bertjax.data.tables import Record
from bertjax.data.units import Unit
from bertjax.errors import UsageError, require
from bertjax.settings import TableSettings
from bertjax.tasks.base import Encoded, LabelledTask, Parser, Prediction, label_of, softmax, text_of
from bertjax.tasks.losses import log_softmax_within

MAX_CHOICES = 32
_CHOICE = re.compile(r"(?:ending|choice|option|answer|)(\d+|[a-z])")


class Choice(LabelledTask):
    """An example's texts are its context, then its choices. Its label counts from 0."""

    metrics = ("accuracy",)
    usual_header = "categories", "prompt", "ending0", "ending1", "ending2", "ending3", "label"  # CODAH

    def plain_format(self, labelled: bool) -> str:
        return "delimited"

    def parser(self, columns: Columns, settings: TableSettings, labelled: bool) -> Parser:
        context = self.text_column(
            columns, settings, "sent1", "question prompt premise context text sentence"
        )
        opening = "sent2" if context == "sent1" and columns.has("sent2") else None  # SWAG
        choices = self._choice_columns(columns, settings)
        names = "label labels gold_label", "answer answer_key correct"
        label = self.label_column(columns, settings, *names) if labelled else None

        def parse(place: str, record: Record) -> Example:
            if len(choices) == 1:
                endings = [as_text(each) for each in as_list(record.get(choices[0]), "choices")]
            else:
                endings = [as_text(record.get(each)) for each in choices]
            while endings and not endings[-1].strip():  # A question may have fewer choices than others.
                endings.pop()
            require(
                2 <= len(endings) <= MAX_CHOICES, f"there are {len(endings)} choices, not 2 to {MAX_CHOICES}."
            )
            number = label and _number(class_name(label_of(record, label)), endings)
            start = as_text(record.get(opening)) + " " if opening else ""
            return Example(
                place, (text_of(record, context, labelled), *(start + each for each in endings)), number
            )

        return parse

    def _choice_columns(self, columns: Columns, settings: TableSettings) -> list[str]:
        """One for each choice, or one that holds lists."""
        remembered = self.config.choice_columns
        given = settings.choice_columns or (remembered if columns.has(*remembered) else ())
        if given:
            return [columns.named(each) for each in given]
        numbered = sorted(filter(_CHOICE.fullmatch, columns.keys), key=lambda each: (len(each), each))
        numbered = [each for each in numbered if len(each) > 2] or numbered
        if len(numbered) > 1:
            return [columns.named(each) for each in numbered]
        return [columns.need("the choices", None, "choices endings options", flag="--choice-columns")]

    def encode(self, examples: Sequence[Example], training: bool = False) -> Iterator[Encoded]:
        pieces = iter(self.tokenizer.encode([text for each in examples for text in each.texts]))
        for example in examples:
            context = next(pieces)
            ids, parts, cut = zip(
                *[self.cut_sequence(context, next(pieces)) for _ in example.texts[1:]], strict=True
            )
            columns = [0, *accumulate(map(len, ids[:-1]))]
            # Labels number the choices from 1, to tell the loss where each question starts.
            labels, weights = range(1, len(ids) + 1), [n == example.label for n in range(len(ids))]
            yield Encoded([Unit(sum(ids[1:], ids[0]), sum(parts, ()), columns, labels, weights)], any(cut))

    def loss(self, logits: Array, inputs: Inputs, targets: Targets) -> Array:
        labels = jnp.asarray(targets.labels)
        return -log_softmax_within(logits[..., 0], (labels == 1).cumsum(1) * (labels > 0))

    def decode(self, example: Example, encoded: Encoded, outputs: list[np.ndarray]) -> Prediction:
        scores = softmax(outputs[0][:, 0])
        return {"label": int(scores.argmax()), "score": float(scores.max()), "scores": scores.tolist()}

    def score(self, examples: list[Example], predictions: list[Prediction]) -> dict[str, float]:
        right = [each.label == guess["label"] for each, guess in zip(examples, predictions, strict=True)]
        return {"accuracy": float(np.mean(right))}


def _number(label: str, choices: list[str]) -> int:
    """From a number that counts from 0, a letter, or the choice itself."""
    numbers = [str(each) for each in range(len(choices))]
    for names in (
        numbers,
        string.ascii_lowercase[: len(choices)],
        [each.strip().casefold() for each in choices],
    ):
        if label.casefold() in list(names):
            return list(names).index(label.casefold())
    raise UsageError(
        f'the label "{label[:60]}" is not 0 to {len(choices) - 1}, a letter, or one of the choices.'
    )
