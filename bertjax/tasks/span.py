"""Answer spans, as in SQuAD: where in a passage the answer to a question starts and ends."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from bertjax.batch import Inputs, Targets
from bertjax.config.schema import TaskConfig
from bertjax.config.settings import TableSettings, TextSettings
from bertjax.data.finetuning.bad_rows import BadRows
from bertjax.data.finetuning.examples import Example
from bertjax.data.finetuning.units import Unit
from bertjax.data.finetuning.windows import tokens_within, windows, with_marks
from bertjax.data.tables.cells import as_text, is_missing, list_in, unpacked
from bertjax.data.tables.columns import Columns, key
from bertjax.data.tables.readers import Plain, Record
from bertjax.errors import UsageError, require
from bertjax.model.layers import gather
from bertjax.model.ops.losses import END, OTHER, START, span_loss
from bertjax.tasks.base import Encoded, LabelledTask, Parser, Prediction, label_of, softmax, text_of
from bertjax.tasks.scores import answer_scores

MAX_QUESTION_TOKENS = 64
MAX_ANSWER_TOKENS = 30


class Answer(NamedTuple):
    text: str
    start: int | None


class Span(LabelledTask):
    """An example's texts are its question and its passage. Its label lists the accepted answers, if any."""

    head = "span"
    max_len = 384
    metrics = "f1", "exact_match"
    reads_verdicts = False

    @property
    def outputs(self) -> int:
        return 2

    def plain_format(self, labelled: bool) -> Plain:
        return "delimited"

    def parser(self, columns: Columns, settings: TableSettings, labelled: bool) -> Parser:
        listed = columns.has("text", "text_pair")
        question = self.text_column(
            columns, settings, "question query", "text" if listed else "", what="the question"
        )
        passage = columns.need(
            "the passage",
            settings.pair_column,
            "context passage paragraph text_pair",
            "text document",
            flag="--pair-column",
            remembered=self.pair_column,
        )
        label = (
            self.label_column(columns, settings, "answers answer answer_text", what="the answers")
            if labelled
            else None
        )
        identifier = next((key(name) for name in ("id", "qid", "question_id") if columns.has(name)), "id")

        def parse(place: str, record: Record) -> Example:
            texts = text_of(record, question, labelled), text_of(record, passage, labelled)
            return Example(place, texts, label and _answers(record, label, texts[1]), record.get(identifier))

        return parse

    def read(self, data: Any, settings: TextSettings) -> Iterator[Example]:
        for number, example in enumerate(super().read(data, settings)):
            yield example._replace(id=example.id if isinstance(example.id, str | int) else number)

    def learn(self, examples: list[Example]) -> TaskConfig:
        require(any(example.label for example in examples), "no training question has an answer.")
        return replace(self.config, pair=True, abstains=not all(example.label for example in examples))

    def subject(self, example: Example) -> str:
        return example.texts[1]

    def with_final_labels(self, examples: list[Example], bad: BadRows) -> list[Example]:
        return bad.passing(examples, lambda example: example.label and _locate(example))

    def encode(self, examples: Sequence[Example], training: bool = False) -> Iterator[Encoded]:
        distinct = list({example.texts[1] for example in examples})
        passages = dict(zip(distinct, self.tokenizer.locate(distinct), strict=True))
        questions = self.tokenizer.encode([example.texts[0] for example in examples])
        frame = self.tokenizer.frame
        room = self.config.max_len - frame.size(pair=True)
        limit = min(MAX_QUESTION_TOKENS, room // 2)
        for example, whole in zip(examples, questions, strict=True):
            question, (ids, offsets, _) = whole[:limit], passages[example.texts[1]]
            answer = tokens_within(offsets, _locate(example)) if training and example.label else range(0)
            found = list(windows(len(ids), room - len(question), self.config.stride))
            units, passage_start = [], frame.second_start(len(question))
            for tokens, _ in found:
                sequence, parts = self.sequence(question, ids[tokens.start : tokens.stop])
                labels, weights = np.full(len(sequence), OTHER, np.int8), np.zeros(len(sequence), np.int8)
                # A window that lacks the answer, or part of it, should point at its first token.
                inside = answer and answer[0] in tokens and answer[-1] in tokens
                for bit, end in (START, 0), (END, -1):
                    position = passage_start + answer[end] - tokens.start if inside else 0
                    labels[position] |= bit
                    weights[position] += 1
                units.append(Unit(sequence, parts, np.arange(len(sequence), dtype=np.int16), labels, weights))  # type: ignore[arg-type]
            yield Encoded(units, len(whole) > limit, (offsets, found, passage_start))

    def loss(self, logits: Array, inputs: Inputs, targets: Targets) -> Array:
        sequence_ids = gather(jnp.asarray(inputs.sequence_ids), jnp.asarray(targets.positions))
        return span_loss(logits, targets.labels, sequence_ids)

    def decode(self, example: Example, encoded: Encoded, outputs: list[np.ndarray]) -> Prediction:
        offsets, found, passage_start = encoded.notes
        candidates, nothing = [], []
        blank = offsets[:, 0] == offsets[:, 1]  # Some tokenizers have tokens for spaces and line breaks.
        for (tokens, own), logits in zip(found, outputs, strict=True):
            chances = softmax(logits.T)
            nothing.append((logits[0].sum(), chances[0, 0] * chances[1, 0]))
            if blank[own.start : own.stop].all():
                continue
            # As in the released code, an answer starts in the window that shows the most around its start.
            shift = passage_start - tokens.start
            starts = np.arange(own.start, own.stop)[:, None]
            ends = np.minimum(starts + np.arange(MAX_ANSWER_TOKENS), tokens[-1])
            sums = logits[starts + shift, 0] + logits[ends + shift, 1]
            sums[blank[starts] | blank[ends]] = -np.inf
            best = np.unravel_index(sums.argmax(), sums.shape)
            first, last = starts[best[0], 0], ends[best]
            candidates.append((sums[best], chances[0, first + shift] * chances[1, last + shift], first, last))
        if not candidates or (self.config.abstains and min(nothing)[0] > max(candidates)[0]):
            return {
                "id": example.id,
                "answer": "",
                "start": None,
                "end": None,
                "score": float(min(nothing)[1]),
            }
        _, score, first, last = max(candidates)
        start, end = with_marks(example.texts[1], offsets[first, 0], offsets[last, 1])
        answer = example.texts[1][start:end]
        return {"id": example.id, "answer": answer, "start": start, "end": end, "score": float(score)}

    def score(self, examples: list[Example], predictions: list[Prediction]) -> dict[str, float]:
        truth = [[answer.text for answer in example.label] for example in examples]
        return answer_scores(truth, [prediction["answer"] for prediction in predictions])


def _answers(record: Record, column: str, passage: str) -> tuple[Answer, ...]:
    """From SQuAD's list of dicts, Hugging Face's dict of lists, a list of texts, or one text."""
    if str(record.get("isimpossible")).lower() == "true":
        return ()
    cell = label_of(record, column)
    # An answer may itself look like a list.
    given = cell if isinstance(cell, str) and cell != "[]" and cell in passage else unpacked(cell)
    if isinstance(given, Mapping) and not isinstance(given.get("text"), str):
        texts = list_in(given.get("text"), "answers' texts")
        starts = list_in(given.get("answer_start", []), "answers' starts") + [None] * len(texts)
        given = [{"text": text, "answer_start": start} for text, start in zip(texts, starts, strict=False)]
    if not isinstance(given, list | tuple):
        given = [
            given
            if isinstance(given, Mapping)
            else {"text": given, "answer_start": record.get("answerstart")}
        ]
    answers = []
    for answer in (item if isinstance(item, Mapping) else {"text": item} for item in given):
        text, start = as_text(answer.get("text")), answer.get("answer_start")
        require(text.strip(), "an answer has no text.")
        whole = "" if is_missing(start) else str(start).strip().removesuffix(".0")
        answers.append(Answer(text, int(whole) if whole.isdecimal() else None))
    return tuple(answers)


def _locate(example: Example) -> tuple[int, int]:
    """The first answer's characters. Its stated start is a hint: tools count emoji and CRLF differently."""
    (text, hint), passage = example.label[0], example.texts[1]
    text = text.strip()
    if hint is None or not passage.startswith(text, hint):
        # Without a hint, a whole word comes before part of one.
        words = list(re.finditer(rf"(?<!\w){re.escape(text)}(?!\w)", passage)) if hint is None else []
        starts = [match.start() for match in words or re.finditer(re.escape(text), passage)]
        if not starts:
            raise UsageError(f'{example.place}: the answer "{text[:60]}" is not in its passage.')
        wanted = hint or 0
        hint = min(starts, key=lambda offset: abs(offset - wanted))
    return hint, hint + len(text)
