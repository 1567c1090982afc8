"""What a table's cell holds: a text, a list, a named class or nothing."""

import ast
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from numbers import Number
from typing import Any, Self

from bertjax.data.tables.annotations import NO_GOLD
from bertjax.errors import UsageError, require

MAX_TEXT_CHARACTERS = 2**22
_ITEM = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d[\d.e+-]*+|True|False"""
_NUMPY_LIST = re.compile(rf"\s*\[\s*(?:(?:{_ITEM})\s*)++\]\s*")
_HALF_EMOJI = re.compile("[\ud800-\udfff]")


def is_missing(cell: Any) -> bool:
    """Empty, or how Python or pandas says so. The words NA and null are text."""
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or (isinstance(cell, Number) and cell != cell) or type(cell).__name__ == "NAType"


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
    """A spreadsheet holds a list or a dict as JSON or, if pandas wrote it, as Python or NumPy shows it."""
    if isinstance(cell, str) and _NUMPY_LIST.fullmatch(cell):  # Python would join its strings into one.
        cell = f"[{', '.join(re.findall(_ITEM, cell))}]"
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        for parse in json.loads, ast.literal_eval:
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(cell.strip())
    return cell.tolist() if hasattr(cell, "tolist") else cell


class Declared(str):
    """A class's name, from a dataset that also gives it a number."""

    number: int

    def __new__(cls, name: str, number: int) -> Self:
        self = super().__new__(cls, name)
        self.number = number
        return self


def declared(names: Iterable[str]) -> list[Declared]:
    return [Declared(name, number) for number, name in enumerate(names)]


def with_class_names(value: Any, names: list[Declared]) -> Any:
    """A class's number, or a list of them, by name."""
    if isinstance(value, list):
        return [with_class_names(item, names) for item in value]
    return names[value] if value in range(len(names)) else NO_GOLD if value == -1 else None
