"""A stream of text as clean lines of bounded length."""

import io
import unicodedata
from collections.abc import Callable, Iterator
from typing import IO

PASSAGE_CHARACTERS = 65_536

Passages = Iterator[str | None]
"""Paragraphs, or pieces of very long ones. None ends a document."""


class Unfinished(str):
    """Each piece of a very long line but the last."""


def cleaned(text: str) -> str:
    text = text.replace("\0", "")
    return text if text.isascii() else unicodedata.normalize("NFC", text.replace("\ufeff", ""))


def read_lines(stream: IO[str], strip: Callable[[str], str] = str.strip) -> Iterator[str]:
    """A run of blank lines comes as one, so that it cannot change how a file is read."""
    carried, blank = "", False
    while text := carried + stream.readline(PASSAGE_CHARACTERS - len(carried)):
        carried = ""
        if len(text) == PASSAGE_CHARACTERS and text[-1] != "\n":
            cut = max(text.rfind(". "), text.rfind("。")) + 1 or text.rfind(" ") + 1 or len(text)
            text, carried, blank = text[:cut], text[cut:], False
            if text := strip(cleaned(text)):
                yield Unfinished(text)
        elif (text := strip(cleaned(text))) or not blank:
            blank = not text
            yield text


def lines_of(text: str, strip: Callable[[str], str] = str.strip) -> Iterator[str]:
    return read_lines(io.StringIO(text or "\n", newline=None), strip)
