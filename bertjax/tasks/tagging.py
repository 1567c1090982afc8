"""Named entities, from words with tags or from character spans. Both are held as spans."""

import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from bertjax.batch import Inputs, Targets
from bertjax.config.schema import TaskConfig
from bertjax.config.settings import TableSettings
from bertjax.data.finetuning.bad_rows import BadRows
from bertjax.data.finetuning.examples import Example
from bertjax.data.finetuning.labels import Numbering, class_name, class_names, folded
from bertjax.data.finetuning.units import Unit
from bertjax.data.finetuning.windows import UNSPACED, stripped, tokens_within, windows, with_marks
from bertjax.data.tables.annotations import is_rejected, was_annotated
from bertjax.data.tables.cells import as_text, is_missing, list_in
from bertjax.data.tables.columns import Columns
from bertjax.data.tables.conll import BARE_TAG, TAG
from bertjax.data.tables.readers import Plain, Record
from bertjax.errors import UsageError, require
from bertjax.messages import log
from bertjax.model.ops.losses import cross_entropy
from bertjax.tasks.base import Encoded, LabelledTask, Parser, Prediction, label_of, softmax, text_of
from bertjax.tasks.scores import entity_scores
from bertjax.tokenization.tokenizer import Located

_WITHIN_A_WORD = re.compile("(?<=[A-Za-z])[a-z]")
_UNSPACED = re.compile(f"[{UNSPACED}]")


class Entity(NamedTuple):
    start: int
    end: int
    type: str


class Tagging(LabelledTask):
    """The model tags the first piece of each word in IOB2. An example's label lists its entities."""

    head = "tag"
    listed = ("tokens",)
    metrics = "f1", "precision", "recall"

    def plain_format(self, labelled: bool) -> Plain:
        return "conll" if labelled else "lines"

    def parser(self, columns: Columns, settings: TableSettings, labelled: bool) -> Parser:
        spans = columns.has("entities") or columns.has("spans")
        text = self.text_column(
            columns,
            settings,
            "tokens words" if labelled and not spans else "",
            "text",
            "tokens words",
            "sentence",
        )
        names = "entities spans", "ner_tags", "tags", "labels label"
        label = (
            self.label_column(columns, settings, *names, what="the tags or entities") if labelled else None
        )
        numbered = getattr(settings, "tags", ()) or self.config.tags

        def parse(place: str, record: Record) -> Example:
            none_found = label and is_missing(record.get(label)) and was_annotated(record)
            labels = list_in(label_of(record, label), "tags or entities") if label and not none_found else []
            if text not in ("tokens", "words") and isinstance(record.get(text), str | float | None):
                whole = text_of(record, text, labelled)
                return Example(place, (whole,), label and _given_spans(whole, labels))
            words = [as_text(word) for word in list_in(record.get(text), "words")]
            starts = accumulate((len(word) + 1 for word in words), initial=0)
            spans = [(start, start + len(word)) for start, word in zip(starts, words, strict=False)]
            tags = [_tag(label, numbered) for label in labels]
            return Example(place, (" ".join(words),), label and _tagged(spans, tags), words=spans)

        return parse

    def learn(self, examples: list[Example]) -> TaskConfig:
        types = class_names(entity.type for example in examples for entity in example.label)
        require(types, "the training data has no entities.")
        return replace(self.config, labels=("O", *(f"{part}-{kind}" for kind in types for part in "BI")))

    def needs(self, example: Example) -> Iterable[Hashable]:
        return [folded(entity.type) for entity in example.label]

    def with_final_labels(self, examples: list[Example], bad: BadRows) -> list[Example]:
        if self.config.labels:
            types = Numbering(
                list(dict.fromkeys(filter(None, (_split(tag)[1] for tag in self.config.labels))))
            )
            examples = bad.passing(
                examples, lambda example: [types.of(e.type, example) for e in example.label]
            )
        askew = [
            f"{example.place}: {example.texts[0][entity.start : entity.end]!r:.60}"
            for example in examples
            for entity in example.label
            if any(_WITHIN_A_WORD.match(example.texts[0], offset) for offset in entity[:2])
        ]
        if askew:
            problem = (
                f"{len(askew):,} entities start or end within a word, as at {askew[0]}. Positions count "
                "characters from 0, and an end is the one after the last."
            )
            require(4 * len(askew) < sum(len(example.label) for example in examples), problem)
            log.warning(problem)
        return examples

    def encode(self, examples: Sequence[Example], training: bool = False) -> Iterator[Encoded]:
        located = self.tokenizer.locate([example.texts[0] for example in examples])
        frame = self.tokenizer.frame
        room = self.config.max_len - frame.size(pair=False)
        for example, tokens in zip(examples, located, strict=True):
            firsts, spans = _words(example, tokens)
            firsts, tags = self._targets(example, tokens, firsts) if training else (firsts, 0 * firsts)
            units = []
            for window, own in windows(len(tokens.ids), room, self.config.stride):
                mine = slice(*np.searchsorted(firsts, [own.start, own.stop]))
                ids, parts = self.sequence(tokens.ids[window.start : window.stop])
                positions: Any = firsts[mine] - window.start + len(frame.opening)
                units.append(Unit(ids, parts, positions, tags[mine].tolist(), [1] * len(positions)))
            yield Encoded(units, notes=spans)

    def _targets(self, example: Example, tokens: Located, given: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens to train on, and their tags.

        Raw text is cut at punctuation too, so within an entity the parts of O'Brien each learn a tag.
        """
        firsts, spans = _words(example._replace(words=None), tokens)
        tags = np.full(len(firsts), -1)
        for entity in example.label:
            for place in (covered := tokens_within(spans, entity[:2])):
                tags[place] = self.numbering.of(
                    f"{'I' if place > covered[0] else 'B'}-{entity.type}", example
                )
        kept = (tags >= 0) | np.isin(firsts, given)
        return firsts[kept], np.where(tags < 0, self.numbering.of("O", example), tags)[kept]

    def loss(self, logits: Array, inputs: Inputs, targets: Targets) -> Array:
        return cross_entropy(logits, jnp.int32(targets.labels))

    def decode(self, example: Example, encoded: Encoded, outputs: list[np.ndarray]) -> Prediction:
        text, spans, chances = example.texts[0], encoded.notes, softmax(np.concatenate(outputs))
        entities = []
        for first, stop, kind in runs_of([self.config.labels[best] for best in chances.argmax(-1).tolist()]):
            start, end = with_marks(text, spans[first, 0], spans[stop - 1, 1])
            score = float(chances[first:stop].max(-1).mean())
            entities.append(
                {"start": start, "end": end, "label": kind, "text": text[start:end], "score": score}
            )
        return {"entities": entities}

    def score(self, examples: list[Example], predictions: list[Prediction]) -> dict[str, float]:
        truth = {(n, *e[:2], folded(e.type)) for n, example in enumerate(examples) for e in example.label}
        guesses = {
            (n, e["start"], e["end"], folded(e["label"]))
            for n, prediction in enumerate(predictions)
            for e in prediction["entities"]
        }
        return entity_scores(truth, guesses)


def _split(tag: str) -> tuple[str, str]:
    """Its prefix and its type. A tag without a prefix goes on with whatever of its type stands before it."""
    if tag in ("O", "o"):
        return "O", ""
    return (tag[0].upper(), tag[2:]) if TAG.fullmatch(tag) else ("I", tag)


def runs_of(tags: Sequence[str]) -> Iterator[Entity]:
    """The entities in IOB1, IOB2, BIOES or BILOU tags, counted in words."""
    start, current, closed = 0, "", False
    for place, (prefix, kind) in enumerate(map(_split, [*tags, "O"])):
        if folded(kind) != folded(current) or prefix in "BSU" or closed:
            if current:
                yield Entity(start, place, current)
            start, current = place, kind
        closed = prefix in "ELSU"


def _words(example: Example, tokens: Located) -> tuple[np.ndarray, np.ndarray]:
    """The first token of each word that has one, and those words' characters."""
    offsets, text = tokens.offsets, example.texts[0]
    if example.words is not None:
        spans = np.array(example.words, int).reshape(-1, 2)
        firsts = np.searchsorted(offsets[:, 0], spans[:, 0])
        kept = firsts < np.searchsorted(offsets[:, 0], spans[:, 1])
        return firsts[kept], spans[kept]
    begins = np.diff(tokens.words, prepend=-1) != 0
    if not text.isascii():  # Where words are not set apart, any piece may begin one.
        for place in np.flatnonzero(~begins):
            start = offsets[place, 0]
            apart = offsets[place - 1, 0] < offsets[place - 1, 1] <= start
            begins[place] = apart and bool(_UNSPACED.search(text, start - 1, start + 1))
    firsts = np.flatnonzero(begins)
    lasts = np.append(firsts[1:], len(offsets))[: len(firsts)] - 1
    spans = np.stack([offsets[firsts, 0], offsets[lasts, 1]], 1)
    kept = spans[:, 0] < spans[:, 1]  # Some tokenizers have tokens for spaces and line breaks.
    return firsts[kept], spans[kept]


def _tag(given: Any, numbered: Sequence[str]) -> str:
    """`numbered` are the tags that numbers stand for."""
    if (number := str(given).removesuffix(".0")).isdecimal():
        require(
            int(number) < len(numbered),
            f"expected a tag, not the number {number}. Name each number's tag in order, as in --tags O B-PER "
            "I-PER.",
        )
        given = numbered[int(number)]
    if not (isinstance(given, str) and (TAG.fullmatch(given) or BARE_TAG.fullmatch(given))):
        raise UsageError(f"expected a tag such as O, B-PER or I-PER, not {given!r:.60}.")
    return given


def _tagged(words: list[tuple[int, int]], tags: list[str]) -> tuple[Entity, ...]:
    require(len(tags) == len(words), f"there are {len(words)} words and {len(tags)} tags.")
    return tuple(Entity(words[first][0], words[stop - 1][1], kind) for first, stop, kind in runs_of(tags))


def _span_fields(span: Any) -> tuple[Any, Any, Any, Any]:
    """Its start, its end, its type and any text that it quotes."""
    if not isinstance(span, Mapping):
        start, end, kind = span
        return start, end, kind, None
    suffix = "_offset" if "start_offset" in span else ""
    start, end = span["span"] if "span" in span else (span[f"start{suffix}"], span[f"end{suffix}"])
    (kind,) = span["labels"] if "labels" in span else [span["label" if "label" in span else "type"]]
    return start, end, kind, span.get("text", span.get("name"))


def _offset(given: Any) -> int:
    """Tables often turn 3 into 3.0 or "3"."""
    if not float(given).is_integer():
        raise ValueError(given)
    return int(float(given))


def _given_spans(text: str, given: list[Any]) -> tuple[Entity, ...]:
    """From lists of a start, an end and a label, or from dicts of those as annotation tools name them."""
    entities = []
    for span in given:
        if isinstance(span, Mapping) and is_rejected(span):
            continue
        try:
            start, end, kind, quoted = _span_fields(span)
            start, end = _offset(start), _offset(end)
        except (KeyError, TypeError, ValueError):
            raise UsageError(f"an entity needs a start, an end and a label, unlike {span!r:.80}.") from None
        fits = 0 <= start < end <= len(text) and text[start:end].strip()
        require(fits, f"the entity at {start} to {end} is not within the text's {len(text)} characters.")
        require(
            quoted is None or as_text(quoted).strip() == text[start:end].strip(),
            f"characters {start} to {end} are {text[start:end]!r:.60}, not the entity {quoted!r:.60}.",
        )
        entities.append(Entity(*stripped(text, start, end), class_name(kind)))
    ordered = sorted(set(entities))
    for before, after in pairwise(ordered):
        require(before.end <= after.start, f"the entities at {before.start} and {after.start} overlap.")
    return tuple(ordered)
