"""JSON Lines, and the records in a JSON document or a Python dict."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

from bertjax.data.sources.opening import Source
from bertjax.data.tables.columns import TEXTS, key
from bertjax.data.tables.json_parser import (
    BLOCK,
    MAX_JSON_CHARACTERS,
    MAX_JSON_VALUES,
    DocumentReader,
    parsed_line,
)
from bertjax.errors import UsageError, require

_WRAPPERS, _REPLIES = ("data", "rows", "records", "examples"), ("results", "items")
_PARTS_OF_A_RECORD = {"tokens", "paragraphs", "choices", "options", "answers", "entities", "spans"}
_PARTS_OF_A_RECORD |= set(" ".join(TEXTS).split()) - {"message"}  # Which a server's reply often has.

Placed = Iterator[tuple[str, Any]]
"""Items, each after its place in the input, such as "row 7". A UsageError stands for a broken one."""


def numbered(items: Iterable[Any], word: str = "row") -> Placed:
    return ((f"{word} {number}", item) for number, item in enumerate(items, 1))


def read_json_records(source: Source) -> Placed:
    """JSON Lines or one document, whatever the file is called: datasets use .json for both."""
    opening, more = _first_lines(source)
    if not opening:
        return
    if opening[0] + opening[-1] in ("{}", "[]", '""') and more == opening[0]:
        for number, line in enumerate(source.lines(MAX_JSON_CHARACTERS), 1):
            if not line.isspace() and line:
                yield f"line {number}", parsed_line(line)
        return
    one_line_of_many = source.suffix != ".json" and not more and not opening.startswith("[{")
    with source.open() as stream:
        reader = DocumentReader(source.name, stream)
        if reader.peek() == "[" and not one_line_of_many:
            yield from _records_among(source.name, reader.items())
        elif one_line_of_many:
            yield "line 1", reader.whole()
        else:
            yield from records_in(source.name, reader.whole())


def _first_lines(source: Source) -> tuple[str, str]:
    """The first that is not blank, without the middle of a long one, and the next one's first character."""
    source.beginning()  # It refuses what is not text.
    opening, ended = "", False
    with source.open() as stream:
        while piece := stream.readline(BLOCK):
            text = piece.removeprefix("\ufeff").strip()
            if ended and text:
                return opening, text[0]
            opening = opening[:BLOCK] + text
            ended = bool(opening) and piece.endswith("\n")
    return opening, ""


def _under(columns: Any, rows: list[Any], name: str) -> list[Any]:
    """With pandas' orient="split", rows are lists and their columns are named beside them."""
    if not (isinstance(columns, list) and all(isinstance(row, list) for row in rows)):
        return rows
    require(all(len(row) == len(columns) for row in rows), f"{name} has rows that do not fit its columns.")
    return [dict(zip(map(str, columns), row, strict=True)) for row in rows]


def _lists_of_records(document: Mapping[Any, Any], depth: int = 3) -> dict[str, list[Any]]:
    """Those that it wraps, by name. What a record itself holds, such as its entities, is not wrapped."""
    lists = {str(name): value for name, value in document.items() if isinstance(value, list)}
    if named := [name for name in lists if key(name) in _WRAPPERS]:
        return {named[0]: lists[named[0]]}
    if _PARTS_OF_A_RECORD & set(map(key, document)):
        return {}
    found = {
        name: items
        for name, items in lists.items()
        if key(name) in _REPLIES or (items and isinstance(items[0], Mapping))
    }
    for value in document.values() if depth and not found else ():
        found |= _lists_of_records(value, depth - 1) if isinstance(value, Mapping) else {}
    return found


def records_in(name: str, document: Any) -> Placed:
    """The records in a list, in a wrapper around one, in a dict of columns, or in SQuAD's layout."""
    if isinstance(document, Mapping):
        document = _unwrapped(name, document)
    return _records_among(name, iter(document if isinstance(document, list) else [document]))


def _unwrapped(name: str, document: Mapping[Any, Any]) -> Any:
    values, tokens = list(document.values()), document.get("tokens")
    require(
        not any(hasattr(value, "features") for value in values),
        f"{name} has the splits {', '.join(map(str, document))}. Give one of them.",
    )
    if values and all(isinstance(value, Mapping) for value in values):
        if all(str(name).isdigit() for name in document) or "text" in values[0]:  # pandas' orient="index".
            return values
        if not _lists_of_records(document):  # As pandas writes by default.
            require(
                len(values) * len(values[0]) <= MAX_JSON_VALUES, f"{name} has columns of different lengths."
            )
            return [{column: cells.get(row) for column, cells in document.items()} for row in values[0]]
    wrapped = _lists_of_records(document)
    one_sentence = isinstance(tokens, list) and any(isinstance(token, str) for token in tokens)
    columns = values and all(isinstance(value, list) for value in values) and not one_sentence
    require(
        len(wrapped) < 2, f"{name} has records under {', '.join(wrapped):.200}. Save each in its own file."
    )
    for wrapper, records in wrapped.items():
        if key(wrapper) in _WRAPPERS or not columns or any(len(column) != len(records) for column in values):
            return _under(document.get("columns"), records, name)
        if len(values) == 1:
            return records
    if columns:
        require(len(set(map(len, values))) == 1, f"{name} has columns of different lengths.")
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    return document


def _records_among(name: str, items: Iterator[Any]) -> Placed:
    first = list(islice(items, 1))
    if not (first and isinstance(first[0], Mapping) and "paragraphs" in first[0]):
        return numbered(chain(first, items), "record")
    try:
        questions = [
            {"context": paragraph["context"]} | question
            for article in chain(first, items)
            for paragraph in article["paragraphs"]
            for question in paragraph["qas"]
        ]
    except (KeyError, TypeError):
        raise UsageError(
            f"{name} is not in SQuAD's layout: each paragraph needs a context and qas."
        ) from None
    return (
        (f"question {question.get('id', number)}", question) for number, question in enumerate(questions, 1)
    )
