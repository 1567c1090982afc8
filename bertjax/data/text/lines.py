"""A stream of text as clean lines of bounded length."""

import io
import unicodedata
from collections.abc import Iterator
from typing import IO

PASSAGE_CHARACTERS = 65_536

Passages = Iterator[str | None]
"""Paragraphs, or pieces of very long ones. None ends a document."""


class Unfinished(str):
    """Each piece of a very long line but the last."""


def cleaned(text: str) -> str:
    text = text.replace("\0", "")
    return text if text.isascii() else unicodedata.normalize("NFC", text.replace("\ufeff", ""))


def read_lines(stream: IO[str], spaces: bool = False) -> Iterator[str]:
    """A run of blank lines comes as one, so that it cannot change how a file is read.

    `spaces` keeps those at a line's ends.
    """
    dropped = "\n" if spaces else None
    carried, blank = "", False
    while text := carried + stream.readline(PASSAGE_CHARACTERS - len(carried)):
        carried = ""
        if len(text) == PASSAGE_CHARACTERS and text[-1] != "\n":
            cut = max(text.rfind(". "), text.rfind("。")) + 1 or text.rfind(" ") + 1 or len(text)
            text, carried, blank = text[:cut], text[cut:], False
            if text := cleaned(text).strip(dropped):
                yield Unfinished(text)
        elif (text := cleaned(text).strip(dropped)) or not blank:
            blank = not text
            yield text


def lines_of(text: str, spaces: bool = False) -> Iterator[str]:
    return read_lines(io.StringIO(text or "\n", newline=None), spaces)
