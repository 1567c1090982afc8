"""From a source to its documents, holding only a passage or a record at a time."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import Any

from bertjax.config.settings import PrepareSettings, TextSettings
from bertjax.data.sources.opening import Source
from bertjax.data.tables.cells import as_text
from bertjax.data.tables.columns import TEXTS, Columns
from bertjax.data.tables.delimited import is_table
from bertjax.data.tables.readers import (
    JSON_RECORD,
    TABLE_SUFFIXES,
    Expected,
    Record,
    Table,
    accepted_by,
    parsed,
    read_table,
)
from bertjax.data.text.layouts import is_bert_layout, is_hard_wrapped, plain_text
from bertjax.data.text.lines import PASSAGE_CHARACTERS, Passages, cleaned, lines_of, read_lines
from bertjax.data.text.markup import MARKUPS
from bertjax.errors import require
from bertjax.tokenization.coverage import visible_length

_SAMPLE_CHARACTERS = 200_000
_SAMPLE_LINES = 5000
_TOP_LINES = 40

READINGS = {
    **{name: markup.description for name, markup in MARKUPS.items()},
    **{unit: f"a document per {unit}" for unit in ("record", "file", "line")},
    "block": "a document per block of lines",
    "corpus": "a prepared corpus",
}


@dataclass
class Tally:
    """What reading some sources has found."""

    readings: Counter[str] = field(default_factory=Counter)
    """The files, by how they were read."""
    left_out: Counter[str] = field(default_factory=Counter)
    """Characters other than spaces, by the format whose reader dropped them."""
    characters: Counter[str] = field(default_factory=Counter)
    """How many there are in `all`, and an estimate of the `unknown` ones."""

    def add(self, counts: Mapping[str, Mapping[str, int]]) -> None:
        """`counts` is another's `vars`."""
        for name, own in vars(self).items():
            own.update(counts.get(name, {}))


def read_passages(source: Source, settings: PrepareSettings, tally: Tally) -> Passages:
    kind: str = settings.format
    if table := _as_table(source, settings):
        kind = kind if kind in MARKUPS or kind == "text" else "auto"
        if kind == "auto" and not source.suffix and table.columns.has("id", "url", "title"):
            kind = "wikiextractor"
        yield from _records(texts_in(table, settings.text_field), kind, settings.documents, tally)
    else:
        if kind == "auto" and source.suffix in (".md", ".markdown") and settings.documents in (None, "file"):
            kind = "markdown"
        with source.open() as stream:
            lines = read_lines(stream, spaces=kind == "markdown")
            yield from _text(lines, kind, settings.documents or source.documents, tally)
    yield None


def texts_in(table: Table, field: str | None) -> Iterator[str]:
    """Each record's text. A list in a cell is its lines."""
    return parsed(table, partial(_text_parser, field))


def _text_parser(field: str | None, columns: Columns) -> Callable[[str, Record], str]:
    column = columns.need("the text", field, *TEXTS, "article raw_content contents", flag="--text-field")

    def text(place: str, record: Record) -> str:
        require(column in record, "the text is missing.")
        cell: Any = record[column]
        cell = cell.tolist() if hasattr(cell, "tolist") else cell
        lines = cell if isinstance(cell, list | tuple) else [cell]
        return "\n".join([as_text(line, limit=None) for line in lines])

    return text


def _as_table(source: Source, settings: PrepareSettings) -> Table | None:
    suffices = accepted_by(partial(_text_parser, settings.text_field))
    suffix = f".{settings.format}" if f".{settings.format}" in TABLE_SUFFIXES else source.suffix
    if not source.records and suffix not in TABLE_SUFFIXES:
        start = source.beginning()
        header = Columns(source.name, re.split("[\t,;|]", start.partition("\n")[0]))
        # WikiExtractor's JSON has no suffix, and a spreadsheet saves tables as .txt.
        headed = header.has(settings.text_field) or (
            len(header.names) > 1
            and header.has("text")
            and is_table(source, lambda cells: suffices(Columns(source.name, cells)))
        )
        suffix = ".jsonl" if JSON_RECORD.match(start) else ".csv" if headed else ""
        if not suffix or settings.format != "auto":
            return None
    return read_table(source, suffix, TextSettings(), Expected("delimited", suffices, listed=["text"]))


def _records(texts: Iterator[str], kind: str, unit: str | None, tally: Tally) -> Passages:
    top = list(islice(texts, 8))
    texts = chain(top, texts)
    # WikiText is published with a line in each record.
    by_line = _markup_of([line[:PASSAGE_CHARACTERS].strip() for line in top]) if kind == "auto" else kind
    if unit or by_line == "wikitext":
        yield from _text(chain.from_iterable(map(lines_of, texts)), kind, unit, tally)
        return
    within = Tally(left_out=tally.left_out)  # A record may be a whole book, with a markup of its own.
    for text in texts:
        if len(text) < PASSAGE_CHARACTERS and "\n" not in text and "\r" not in text and kind not in MARKUPS:
            yield cleaned(text).strip()
        else:
            yield from _text(lines_of(text, spaces=kind == "markdown"), kind, "file", within)
        yield None
    tally.readings.update(
        ["record", *(reading for reading in within.readings if reading in MARKUPS and kind == "auto")]
    )


def _text(lines: Iterator[str], kind: str, unit: str | None, tally: Tally) -> Passages:
    sample = _take_sample(lines)
    lines = chain(sample, lines)
    if (kind := _markup_of(sample) if kind == "auto" else kind) in MARKUPS:
        tally.readings[kind] += 1
        return _without_markup(lines, kind, tally)
    unit = unit or ("block" if is_bert_layout(sample) else "file")
    tally.readings[unit] += 1
    return plain_text(lines, unit, wrapped=unit != "line" and is_hard_wrapped(sample))


def _without_markup(lines: Iterator[str], kind: str, tally: Tally) -> Passages:
    taken, given = _Length(), _Length()
    for passage in MARKUPS[kind].read(map(taken.add, lines)):
        yield passage and given.add(passage)
    tally.left_out[kind] += max(taken.total() - given.total(), 0)


class _Length:
    """Of many texts, which are counted together because that is several times as quick."""

    def __init__(self) -> None:
        self._counted = self._waiting_size = 0
        self._waiting: list[str] = []

    def add(self, text: str) -> str:
        self._waiting.append(text)
        self._waiting_size += 1 + len(text)
        if self._waiting_size > PASSAGE_CHARACTERS:
            self.total()
        return text

    def total(self) -> int:
        self._counted += visible_length("".join(self._waiting))
        self._waiting, self._waiting_size = [], 0
        return self._counted


def _markup_of(sample: list[str]) -> str:
    top = list(islice(filter(None, sample), _TOP_LINES))
    return next((name for name, markup in MARKUPS.items() if top and markup.shows_in(top)), "text")


def _take_sample(lines: Iterator[str]) -> list[str]:
    sample, size = [], 0
    for line in lines:
        sample.append(line)
        size += len(line)
        if size > _SAMPLE_CHARACTERS or len(sample) > _SAMPLE_LINES:
            break
    return sample
