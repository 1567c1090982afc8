"""CoNLL files: a word and its tag on each line, and an empty line after each sentence."""

import csv
import re
import statistics
from collections.abc import Iterator, Sequence
from itertools import chain, islice, pairwise, takewhile
from typing import Any, NamedTuple

from bertjax.data.sources.opening import Source
from bertjax.data.tables.columns import key
from bertjax.errors import UsageError, require

TAG = re.compile(r"O|[BIESLU]-\S.*", re.IGNORECASE)
BARE_TAG = re.compile(r"(?![BIESLU](_.*)?$)(?!.*[-_][BIESLU]$)[^\W\d_]\S*", re.IGNORECASE)
"""A type alone, such as PERSON. B, B_PER and PER-B are not types, and reading them so would be wrong."""
_CHUNK = re.compile(r"O|[BIES]-([NVP][PC]|ADJP|ADVP|SBAR|PRT|CONJP|INTJ|LST|UCP)")
"""The phrases that CoNLL-2003 tags beside the entities."""
_WORDS = {"word", "words", "token", "tokens", "text", "form"}
_TAGS = "nertags nertag ner", "tag tags label labels"
_SAMPLED_LINES = 2000


class _Places(NamedTuple):
    word: int
    tag: int
    """Negative if it is counted from a line's end."""
    sentence: int | None
    """Of a column that says which sentence a word is in."""


def read_conll(source: Source, header: Sequence[str], named: str | None) -> Iterator[tuple[str, Any]]:
    """Each sentence's place, and its `tokens` and `tags` or a UsageError. `named` is the tags' column."""
    rows = (
        (number, line, _cells(line.strip(" \r\n"), source.suffix == ".csv"))
        for number, line in enumerate(chain(source.lines(), [""]), 1)
    )
    top = list(islice(rows, _SAMPLED_LINES))
    sample = [cells for _, _, cells in top if any(cells) and not cells[0].startswith(("#", "-DOCSTART-"))]
    titled = sample and _WORDS & set(map(key, sample[0])) and not any(map(TAG.fullmatch, sample[0]))
    heading = sample.pop(0) if titled and _names_columns(sample) else None
    places = _places(source.name, header or heading or (), sample, named)
    form = _form_of([cells[places.tag] for cells in sample if _is_whole(cells, places)])
    words: list[str] = []
    tags: list[str] = []
    first, sentence, fault = 0, "", None
    for number, line, cells in chain(top, rows):
        between = not any(cells) or cells[0] == "-DOCSTART-" or cells == heading
        name = "" if between or places.sentence is None else cells[places.sentence]
        if (words or fault) and (between or name not in ("", sentence)):
            yield fault or (f"line {first}", {"tokens": words, named or "tags": tags})
            words, tags, fault = [], [], None
        if between:
            continue
        if _is_whole(cells, places) and form.fullmatch(cells[places.tag]):
            first, sentence = first if words else number, name or sentence
            words.append(cells[places.word])
            tags.append(cells[places.tag])
        elif words or not line.startswith(("# ", "#\t")):
            problem = f"expected a word and then a tag such as O, B-PER or I-PER, not {line.strip()[:60]!r}."
            fault, sentence = fault or (f"line {number}", UsageError(problem)), name or sentence


def _names_columns(sample: list[list[str]]) -> bool:
    """Is the first line a header, and not the word "Text" with a bare tag that others have too?"""
    return not any(cells[-1] == sample[0][-1] and cells != sample[0] for cells in sample)


def _is_whole(cells: list[str], places: _Places) -> bool:
    return len(cells) > max(places.word + (places.tag < 0), places.tag)


def _form_of(tags: list[str]) -> re.Pattern[str]:
    """Tags are all of one form, so that a line that lacks its tag is not read as one with a new type."""
    if tags and _numbers(tags):
        return re.compile(r"\d+")
    prefixed = any(len(tag) > 1 and TAG.fullmatch(tag) for tag in tags)
    return BARE_TAG if "O" in tags and not prefixed else TAG


def _places(file: str, names: Sequence[str], sample: list[list[str]], named: str | None) -> _Places:
    """By their names. Otherwise the word comes after any ids, and the tags are where they show, or last."""
    keys = [key(name) for name in names]
    width = statistics.mode(map(len, sample)) if sample else 0
    columns = list(zip(*(cells for cells in sample if len(cells) == width), strict=True))
    # The word and its tag follow any ids. Words are numbered 1, 2, 3, and sentences 1, 1, 1, 2.
    ids = list(takewhile(lambda cells: len(cells) > 1 and (_repeats(cells) or _numbers(cells)), columns[:-2]))
    by_sentence = (ids and _repeats(ids[0])) or "".join(keys[:1]).startswith("sentence")
    word = next((n for n, key in enumerate(keys) if key in _WORDS), len(ids))
    require(not named or key(named) in keys, f"{file} has no column {named}. Name its columns with --header.")
    tiers = [key(named)] if named else _TAGS
    tag = next((n for tier in tiers for n, key in enumerate(keys) if key in tier.split()), None)
    return _Places(word, _tag_column(file, columns, word) if tag is None else tag, 0 if by_sentence else None)


def _repeats(cells: Sequence[str]) -> bool:
    return 2 * sum(above == below for above, below in pairwise(cells)) >= len(cells) - 1


def _numbers(cells: Sequence[str]) -> bool:
    return all(map(str.isdecimal, cells))


def _tag_column(file: str, columns: list[tuple[str, ...]], word: int) -> int:
    tagged = [
        number
        for number, cells in enumerate(columns)
        if number != word and 2 * sum(map(bool, map(TAG.fullmatch, cells))) > len(cells)
    ]
    with_entities = [number for number in tagged if not all(map(_CHUNK.fullmatch, columns[number]))]
    if len(with_entities) > 1:
        names = [
            "word" if n == word else "tag" if n == with_entities[0] else "_" for n in range(len(columns))
        ]
        shown = " and ".join(str(number + 1) for number in with_entities)
        raise UsageError(
            f"{file} has tags in the columns {shown}. Choose one by naming the columns, "
            f"as in --header {' '.join(names)}."
        )
    return with_entities[0] if with_entities and with_entities[0] < len(columns) - 1 else -1


def _cells(line: str, spreadsheet: bool) -> list[str]:
    if spreadsheet and "\t" not in line:
        cells = next(csv.reader([line], delimiter=";" if line.rfind(";") > line.rfind(",") else ","), [])
    else:
        cells = line.rstrip("\t").split("\t") if "\t" in line else [cell for cell in line.split(" ") if cell]
    return [cell.strip(" ") for cell in cells]
