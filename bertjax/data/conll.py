"""CoNLL files: a word and its tag on each line, and an empty line after each sentence."""

import csv
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from bertjax.data.columns import key
from bertjax.data.sources import Source
from bertjax.errors import UsageError

TAG = re.compile(r"O|[BIESLU]-\S.*", re.IGNORECASE)
_HEADINGS = {"word", "words", "token", "tokens", "text", "form"}


def read_conll(source: Source) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each sentence's place, and its `tokens` and `tags`, from the first column and the last."""
    words: list[str] = []
    tags: list[str] = []
    first, started = 0, False
    for number, line in enumerate(chain(source.lines(), [""]), 1):
        cells = _cells(line.strip(" \t\n"), source.suffix == ".csv")
        if not any(cells) or cells[0] == "-DOCSTART-":
            if words:
                yield f"line {first}", {"tokens": words, "tags": tags}
            words, tags = [], []
        elif len(cells) > 1 and TAG.fullmatch(cells[-1].strip()):
            first, started = first if words else number, True
            words.append(cells[0])
            tags.append(cells[-1].strip())
        elif not ((line.startswith("# ") and not words) or (not started and key(cells[0]) in _HEADINGS)):
            raise UsageError(
                f"{source.name}, line {number}: expected a word and then a tag such as O, B-PER or I-PER, "
                f"not {line.strip()[:60]!r}."
            )


def _cells(line: str, spreadsheet: bool) -> list[str]:
    if spreadsheet and "\t" not in line:
        return next(csv.reader([line], delimiter=";" if line.rfind(";") > line.rfind(",") else ","), [])
    return line.split("\t" if "\t" in line else " ")
