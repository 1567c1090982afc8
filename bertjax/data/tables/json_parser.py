"""Parsing JSON in bounded memory."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from bertjax.errors import UsageError, require

MAX_JSON_CHARACTERS, MAX_JSON_VALUES = 2**28, 2**23
"""Of what is held in memory at once: a line, an item of a list, or a document that is neither."""
BLOCK = 2**20
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder(strict=False)


def _too_large(text: str) -> bool:
    """Each value takes a hundred bytes or more in Python, however short it is in the file."""
    values = sum(map(text.count, ",[{")) if len(text) > MAX_JSON_VALUES else 0
    return len(text) > MAX_JSON_CHARACTERS or values > MAX_JSON_VALUES


def parsed_line(line: str) -> Any:
    if _too_large(line):
        return UsageError(f"it has over {MAX_JSON_VALUES:,} values.")
    try:
        return _DECODER.decode(line.strip())
    except json.JSONDecodeError as error:
        return UsageError(f"not valid JSON ({error.msg}).")
    except (RecursionError, ValueError):
        return UsageError("nested too deeply, or too long a number.")


class DocumentReader:
    """A JSON document, of which a list is read an item at a time."""

    def __init__(self, name: str, stream: IO[str]) -> None:
        self._name, self._stream = name, stream
        self._text, self._cursor, self._first_line = stream.read(BLOCK).removeprefix("\ufeff"), 0, 1

    def peek(self) -> str:
        """The next character that is not a space, or none at the end."""
        while True:
            self._cursor = _SPACE.match(self._text, self._cursor).end()  # type: ignore[union-attr]
            if self._cursor < len(self._text) or not self._read_on():
                return self._text[self._cursor : self._cursor + 1]

    def whole(self) -> Any:
        while self._read_on():
            pass
        value = self._value()
        self._expect("")
        return value

    def items(self) -> Iterator[Any]:
        self._expect("[")
        if self.peek() != "]":
            yield self._value()
        while self.peek() == ",":
            self._expect(",")
            yield self._value()
        self._expect("]")
        self._expect("")

    def _read_on(self) -> bool:
        """Doubles what is held, and says whether there was more."""
        held = len(self._text) - self._cursor
        if not (more := self._stream.read(min(max(held, BLOCK), MAX_JSON_CHARACTERS + 1 - held))):
            return False
        self._first_line += self._text.count("\n", 0, self._cursor)
        self._text, self._cursor = self._text[self._cursor :] + more, 0
        require(
            not _too_large(self._text),
            f"{self._name} has over {MAX_JSON_CHARACTERS:,} characters or {MAX_JSON_VALUES:,} values in one "
            "piece. Save it as JSON Lines, or as a list of records.",
        )
        return True

    def _value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._cursor)
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if not (cut_off and self._read_on()):
                    raise self._error(f"not valid JSON ({error.msg})", error.pos) from None
            except (RecursionError, ValueError):
                raise self._error("nested too deeply, or too long a number", self._cursor) from None
            else:
                if end < len(self._text) - 16 or not self._read_on():  # A number may go on.
                    self._cursor = end
                    return value

    def _expect(self, character: str) -> None:
        if self.peek() != character:
            raise self._error(f"not valid JSON (expected {character or 'the end'})", self._cursor)
        self._cursor += len(character)

    def _error(self, problem: str, position: int) -> UsageError:
        line = self._first_line + self._text.count("\n", 0, position)
        return UsageError(f"{self._name}, line {line}: {problem}.")
