"""Multiple choice: the context is read once with each choice, and the choices compete in a softmax."""

import string
from collections.abc import Iterator, Sequence
from itertools import accumulate, product, takewhile

import jax.numpy as jnp
import numpy as np
from jax import Array

from bertjax.batch import Inputs, Targets
from bertjax.config.settings import TableSettings
from bertjax.data.finetuning.bad_rows import BadRows
from bertjax.data.finetuning.examples import Example
from bertjax.data.finetuning.labels import class_name
from bertjax.data.finetuning.units import Unit
from bertjax.data.tables.cells import as_text, list_in
from bertjax.data.tables.columns import Columns
from bertjax.data.tables.readers import Plain, Record
from bertjax.errors import require
from bertjax.model.ops.losses import log_softmax_within
from bertjax.tasks.base import Encoded, LabelledTask, Parser, Prediction, label_of, softmax, text_of

MAX_CHOICES = 32
_PREFIXES = "ending", "choice", "option", "answer", ""
_NUMBERINGS = range(MAX_CHOICES + 1), range(1, MAX_CHOICES + 2), string.ascii_lowercase


class Choice(LabelledTask):
    """An example's texts are its context, then its choices. Its label counts from 0."""

    metrics = ("accuracy",)
    reads_verdicts = False
    usual_header = "categories", "prompt", "ending0", "ending1", "ending2", "ending3", "label"  # CODAH

    def plain_format(self, labelled: bool) -> Plain:
        return "delimited"

    def parser(self, columns: Columns, settings: TableSettings, labelled: bool) -> Parser:
        context = self.text_column(
            columns, settings, "sent1", "question prompt", "premise context text sentence"
        )
        passage = columns.find(
            settings.pair_column, "passage article context", flag="--pair-column", remembered=self.pair_column
        )
        opening = "sent2" if context == "sent1" and columns.has("sent2") else None  # SWAG
        if passage not in (None, context):
            context, opening = str(passage), context
        choices = self._choice_columns(columns, settings)
        names = "label labels gold_label", "answer answers answer_key correct"
        label = self.label_column(columns, settings, *names) if labelled else None

        def parse(place: str, record: Record) -> Example:
            if len(choices) == 1:
                endings = [as_text(choice) for choice in list_in(record.get(choices[0]), "choices")]
            else:
                endings = [as_text(record.get(choice)) for choice in choices]
            while endings and not endings[-1].strip():  # A question may have fewer choices than others.
                endings.pop()
            require(
                2 <= len(endings) <= MAX_CHOICES, f"there are {len(endings)} choices, not 2 to {MAX_CHOICES}."
            )
            answer = label and _readings(class_name(label_of(record, label)), endings)
            start = as_text(record.get(opening)) + " " if opening else ""
            return Example(
                place, (text_of(record, context, labelled), *(start + ending for ending in endings)), answer
            )

        return parse

    def _choice_columns(self, columns: Columns, settings: TableSettings) -> list[str]:
        """One for each choice, or one that holds lists."""
        remembered = self.config.choice_columns
        given = settings.choice_columns
        if not given and remembered and columns.remembered(*remembered, flag="--choice-columns"):
            given = remembered
        if given:
            return [columns.named(name) for name in given]
        for prefix, suffixes in product(_PREFIXES, _NUMBERINGS):
            numbered = list(takewhile(columns.has, (f"{prefix}{suffix}" for suffix in suffixes)))
            if len(numbered) > 1:
                return [columns.named(name) for name in numbered]
        return [columns.need("the choices", None, "choices endings options", flag="--choice-columns")]

    def with_final_labels(self, examples: list[Example], bad: BadRows) -> list[Example]:
        """One reading must fit every label: in a sum's choices, "2" may be the answer or its place."""
        best, *others = sorted(
            zip(*(example.label for example in examples), strict=True),
            key=lambda reading: reading.count(None),
        )
        require(
            all(
                other.count(None) > best.count(None) or other == best or set(best) == {None}
                for other in others
            ),
            f"{examples[0].place}: the labels may be the choices' texts or their places. Use letters.",
        )
        numbered = (example._replace(label=number) for example, number in zip(examples, best, strict=True))
        return bad.passing(numbered, _require_choice)

    def encode(self, examples: Sequence[Example], training: bool = False) -> Iterator[Encoded]:
        pieces = iter(self.tokenizer.encode([text for example in examples for text in example.texts]))
        for example in examples:
            context = next(pieces)
            ids, parts, cut = zip(
                *[self.cut_sequence(context, next(pieces)) for _ in example.texts[1:]], strict=True
            )
            positions = [0, *accumulate(map(len, ids[:-1]))]
            # Labels number the choices from 1, to tell the loss where each question starts.
            labels, weights = range(1, len(ids) + 1), [n == example.label for n in range(len(ids))]
            yield Encoded([Unit(sum(ids[1:], ids[0]), sum(parts, ()), positions, labels, weights)], any(cut))

    def loss(self, logits: Array, inputs: Inputs, targets: Targets) -> Array:
        labels = jnp.asarray(targets.labels)
        return -log_softmax_within(logits[..., 0], (labels == 1).cumsum(1) * (labels > 0))

    def decode(self, example: Example, encoded: Encoded, outputs: list[np.ndarray]) -> Prediction:
        scores = softmax(outputs[0][:, 0])
        listed = {"scores": scores.tolist()} if self.all_scores else {}
        return {"label": int(scores.argmax()), "score": float(scores.max()), **listed}

    def score(self, examples: list[Example], predictions: list[Prediction]) -> dict[str, float]:
        right = [
            example.label == guess["label"] for example, guess in zip(examples, predictions, strict=True)
        ]
        return {"accuracy": float(np.mean(right))}


def _require_choice(example: Example) -> None:
    require(
        example.label is not None,
        f"{example.place}: the label names no choice. All labels must be numbers from 0, or all letters, or "
        "all the texts of their choices.",
    )


def _readings(label: str, choices: list[str]) -> list[int | None]:
    """The choice that it names as a number from 0, as a letter, and as a text."""
    count, label = len(choices), label.casefold()
    texts = [class_name(choice).casefold() for choice in choices]
    names = [str(number) for number in range(count)], list(string.ascii_lowercase[:count]), texts
    return [name.index(label) if label in name else None for name in names]
