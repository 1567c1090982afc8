"""One example of a task, and the cells that it is made from."""

import ast
import hashlib
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from numbers import Number
from typing import Any, NamedTuple

from bertjax.errors import UsageError, require

MAX_TEXT_CHARACTERS = 2**22
_HALF_EMOJI = re.compile("[\ud800-\udfff]")

Characters = tuple[int, int]
"""From the first to just before the second."""


class Example(NamedTuple):
    place: str
    """Where it is from, for messages."""
    texts: tuple[str, ...]
    label: Any = None
    """In the task's own form."""
    id: Any = None
    words: Sequence[Characters] | None = None
    """Where the words are, if the text came cut into words."""


def is_missing(cell: Any) -> bool:
    """Empty, or how Python or pandas says so. The words NA and null are text."""
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or (isinstance(cell, float) and math.isnan(cell)) or type(cell).__name__ == "NAType"


def as_text(cell: Any, limit: int | None = MAX_TEXT_CHARACTERS) -> str:
    if isinstance(cell, str):
        if limit and len(cell) > limit:
            raise UsageError(f"the text has over {limit:,} characters. Cut it into parts.")
        # JSON can hold half of an emoji, which is not text.
        return cell if cell.isascii() else _HALF_EMOJI.sub("\ufffd", cell)
    if is_missing(cell):
        return ""
    require(isinstance(cell, Number), f"expected a text, not {cell!r:.60}.")
    return str(cell)


def list_in(cell: Any, what: str) -> list[Any]:
    cell = unpacked(cell)
    require(isinstance(cell, list | tuple), f"the {what} should be a list, not {cell!r:.60}.")
    return list(cell)


def unpacked(cell: Any) -> Any:
    """A spreadsheet holds a list or a dict as JSON or, if pandas wrote it, as Python shows it."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        for parse in json.loads, ast.literal_eval:
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(cell.strip())
    return cell.tolist() if hasattr(cell, "tolist") else cell


def chunks(examples: Iterable[Example], characters: int) -> Iterator[list[Example]]:
    chunk, size = [], 0
    for example in examples:
        chunk.append(example)
        size += 16 + sum(map(len, example.texts))  # Even an empty text takes room.
        if size >= characters:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def fingerprint(examples: Iterable[Example]) -> str:
    """Of what the examples say, not of how their file was saved."""
    digest = hashlib.sha256()
    for example in examples:
        digest.update(ascii((example.texts, example.label)).encode())
    return digest.hexdigest()[:16]
