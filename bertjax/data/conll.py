"""CoNLL files: a word and its tag on each line, and an empty line after each sentence."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

from bertjax.data.columns import key
from bertjax.data.source import Source
from bertjax.errors import UsageError

TAG = re.compile(r"O|[BIESLU]-\S.*", re.IGNORECASE)
_WORDS = {"word", "words", "token", "tokens", "text", "form"}
_TAGS = {"tag", "tags", "ner", "nertag", "nertags", "label", "labels"}


class _Places(NamedTuple):
    word: int
    tag: int
    sentence: int | None
    """Of a column that says which sentence a word is in."""


def read_conll(source: Source, header: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each sentence's place, and its `tokens` and `tags`."""
    rows = (
        (number, line, _cells(line.strip(" \r\n"), source.suffix == ".csv"))
        for number, line in enumerate(chain(source.lines(), [""]), 1)
    )
    top = list(islice(rows, 200))
    sample = [cells for _, _, cells in top if any(cells) and not cells[0].startswith(("#", "-DOCSTART-"))]
    titled = sample and _WORDS & set(map(key, sample[0])) and not any(map(TAG.fullmatch, sample[0]))
    heading = sample.pop(0) if titled else None
    places = _places(header or heading or (), sample)
    words: list[str] = []
    tags: list[str] = []
    first, sentence = 0, ""
    for number, line, cells in chain(top, rows):
        between = not any(cells) or cells[0] == "-DOCSTART-" or cells == heading
        named = "" if between or places.sentence is None else cells[places.sentence]
        if words and (between or named not in ("", sentence)):
            yield f"line {first}", {"tokens": words, "tags": tags}
            words, tags = [], []
        if between:
            continue
        if len(cells) > max(places.word + (places.tag < 0), places.tag) and TAG.fullmatch(cells[places.tag]):
            first, sentence = first if words else number, named or sentence
            words.append(cells[places.word])
            tags.append(cells[places.tag])
        elif words or not line.startswith(("# ", "#\t")):
            raise UsageError(
                f"{source.name}, line {number}: expected a word and then a tag such as O, B-PER or I-PER, "
                f"not {line.strip()[:60]!r}."
            )


def _places(names: Sequence[str], sample: list[list[str]]) -> _Places:
    """By their names. Otherwise the word comes first, or after a number, and the tag last."""
    keys = [key(each) for each in names]
    numbers = [cells[0] for cells in sample if len(cells) > 2 and cells[0].isdecimal()]
    numbered = 1 < len(numbers) == len(sample)
    # Words are numbered 1, 2, 3. Sentences are numbered 1, 1, 1, 2.
    repeats = sum(a == b for a, b in pairwise(numbers))
    by_sentence = (numbered and 2 * repeats >= len(numbers) - 1) or "".join(keys[:1]).startswith("sentence")
    return _Places(
        next((n for n, each in enumerate(keys) if each in _WORDS), int(numbered)),
        next((n for n, each in enumerate(keys) if each in _TAGS), -1),
        0 if by_sentence else None,
    )


def _cells(line: str, spreadsheet: bool) -> list[str]:
    if spreadsheet and "\t" not in line:
        cells = next(csv.reader([line], delimiter=";" if line.rfind(";") > line.rfind(",") else ","), [])
    else:
        cells = line.rstrip("\t").split("\t") if "\t" in line else [each for each in line.split(" ") if each]
    return [each.strip(" ") for each in cells]
