"""JSON Lines, and the records in a JSON document or a Python dict."""

import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

from bertjax.data.columns import key
from bertjax.data.source import Source
from bertjax.errors import UsageError, require

MAX_JSON_CHARACTERS = 2**30
"""A JSON document is held in memory. Every other format is streamed."""

Placed = Iterator[tuple[str, Any]]
"""Items, each after its place in the input, such as "row 7"."""


def numbered(items: Iterable[Any], word: str = "row") -> Placed:
    return ((f"{word} {number}", item) for number, item in enumerate(items, 1))


def read_json_records(source: Source) -> Placed:
    """JSON Lines or one document, whatever the file is called: datasets use .json for both."""

    def parsed(text: str, line: int) -> Any:
        try:
            return json.loads(text, strict=False)
        except json.JSONDecodeError as error:
            raise UsageError(
                f"{source.name}, line {line + error.lineno - 1}: not valid JSON ({error.msg})."
            ) from None
        except (RecursionError, ValueError):
            raise UsageError(
                f"{source.name}, line {line}: nested too deeply, or too long a number."
            ) from None

    lines = ((n, line.strip()) for n, line in enumerate(source.lines(MAX_JSON_CHARACTERS), 1) if line.strip())
    top = list(islice(lines, 2))
    if not top:
        return
    first = top[0][1]
    if len(top) == 2 and first[0] + first[-1] in ("{}", "[]", '""') and top[1][1][0] == first[0]:
        yield from ((f"line {number}", parsed(line, number)) for number, line in chain(top, lines))
        return
    with source.open() as stream:
        text = stream.read(MAX_JSON_CHARACTERS + 1).removeprefix("\ufeff")
    require(len(text) <= MAX_JSON_CHARACTERS, f"{source.name} is too large for one document. Use JSON Lines.")
    document = parsed(text, 1)
    one_line_of_many = source.suffix != ".json" and len(top) == 1 and not first.startswith("[{")
    yield from numbered([document], "line") if one_line_of_many else records_in(source.name, document)


def _under(columns: Any, rows: list[Any], name: str) -> list[Any]:
    """With pandas' orient="split", rows are lists and their columns are named beside them."""
    if not (isinstance(columns, list) and all(isinstance(each, list) for each in rows)):
        return rows
    require(all(len(each) == len(columns) for each in rows), f"{name} has rows that do not fit its columns.")
    return [dict(zip(map(str, columns), each, strict=True)) for each in rows]


def records_in(name: str, document: Any) -> Placed:
    """The records in a list, in a wrapper around one, in a dict of columns, or in SQuAD's layout."""
    if isinstance(document, Mapping):
        values = list(document.values())
        require(
            not any(hasattr(each, "features") for each in values),
            f"{name} has the splits {', '.join(map(str, document))}. Give one of them.",
        )
        wrapped = [v for k, v in document.items() if key(k) in ("data", "rows", "records", "examples")]
        tokens = document.get("tokens")
        one_sentence = isinstance(tokens, list) and any(isinstance(each, str) for each in tokens)
        if wrapped and isinstance(wrapped[0], list):
            document = _under(document.get("columns"), wrapped[0], name)
        elif values and all(isinstance(each, Mapping) for each in values):
            if all(str(each).isdigit() for each in document):  # pandas' orient="index".
                document = values
            else:  # As pandas writes by default.
                document = [{k: v.get(row) for k, v in document.items()} for row in values[0]]
        elif values and all(isinstance(each, list) for each in values) and not one_sentence:
            require(len(set(map(len, values))) == 1, f"{name} has columns of different lengths.")
            document = [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    items = document if isinstance(document, list) else [document]
    if not (items and isinstance(items[0], Mapping) and "paragraphs" in items[0]):
        return numbered(items, "record")
    try:
        questions = [
            {"context": paragraph["context"]} | question
            for article in items
            for paragraph in article["paragraphs"]
            for question in paragraph["qas"]
        ]
    except (KeyError, TypeError):
        raise UsageError(
            f"{name} is not in SQuAD's layout: each paragraph needs a context and qas."
        ) from None
    return ((f"question {each.get('id', number)}", each) for number, each in enumerate(questions, 1))
