"""CSV and TSV files as people save them: with any common separator, quoted or not, under a title."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from bertjax.data.columns import key
from bertjax.data.source import Source
from bertjax.errors import UsageError, require
from bertjax.messages import log

Row = tuple[int, list[str]]
"""Its number, as a spreadsheet shows it, and its cells."""

_SEPARATORS = "\t,;|"
_NO_SEPARATOR = "\0"  # Which no text holds.
_TOP_LINES = 50
_WELL_QUOTED = re.compile(r'"(?:[^"]|"")*+"')


def read_delimited(
    source: Source, suffices: Callable[[list[str]], bool], header: Sequence[str], usual_header: Sequence[str]
) -> tuple[list[str], Iterator[Row]]:
    """The column names and the rows. `suffices` recognises the header among the first rows.

    A file has no header if the user gives one. `usual_header` is for a task whose published files have none.
    """
    top = list(islice(source.lines(), _TOP_LINES))
    require(any(map(str.strip, top)), f"{source.name} is empty.")
    separator, start, names = _find_header(source, top, suffices, header, usual_header)
    if any(each.strip(_SEPARATORS + " \r\n") for each in top[: max(start - 1, 0)]):
        log.info("Skipped what stands above the header, on line %d of %s.", start, source.name)
    # Under one name, a separator is part of the text.
    separator = separator if len(names) > 1 else _NO_SEPARATOR
    quoted = not _quotes_are_text(source, separator, start, len(names))
    return names, _checked(source, _rows(source, separator, start, quoted), names)


def _find_header(
    source: Source,
    top: list[str],
    suffices: Callable[[list[str]], bool],
    header: Sequence[str],
    usual_header: Sequence[str],
) -> tuple[str, int, list[str]]:
    """The separator, the number of lines before the data, and the names."""
    readings = {
        separator: [
            (number, next(csv.reader([line.rstrip("\r\n")], delimiter=separator)))
            for number, line in enumerate(top, 1)
            if line.strip(_SEPARATORS + " \r\n")
        ]
        for separator in _SEPARATORS
    }
    recognised = [
        (_filled(cells) < 2, number, -len(cells), separator, cells)
        for separator, rows in readings.items()
        for number, cells in rows
        if not header and suffices(cells) and _heads_the_table(top, separator, number, dict(rows), suffices)
    ]
    if recognised:
        _, number, _, separator, cells = min(recognised)
        return separator, number, cells

    def agreeing(separator: str) -> list[Row]:
        widths = Counter(len(cells) for _, cells in readings[separator] if len(cells) > 1)
        return [row for row in readings[separator] if widths and len(row[1]) == widths.most_common(1)[0][0]]

    separator = max(_SEPARATORS, key=lambda each: len(agreeing(each)))
    rows = (
        agreeing(separator)
        if 2 * len(agreeing(separator)) > len(readings[separator])
        else readings[separator]
    )
    require(rows, f"{source.name} is empty.")
    number, cells = next((row for row in rows if _filled(row[1]) > 1), rows[0])
    if header:
        return separator, 0, list(header)
    if len(cells) == len(usual_header) and any(each.strip().isdigit() for each in cells):
        return separator, number - 1, list(usual_header)
    return separator, number, cells


def _heads_the_table(
    top: list[str],
    separator: str,
    number: int,
    rows: dict[int, list[str]],
    suffices: Callable[[list[str]], bool],
) -> bool:
    """Is a row that has the right names the header, and not data with a cell such as "review"?"""
    cells = rows[number]
    if number == min(rows) or not any(suffices([each]) for each in cells):
        return True
    below = [
        len(each) == len(cells) for each in csv.reader(top[number:], delimiter=separator) if _filled(each)
    ]
    under_a_title = _filled(rows.get(number - 1, [])) < _filled(cells)
    return under_a_title and (len(cells) == 1 or 2 * sum(below) > len(below))


def _filled(cells: list[str]) -> int:
    return sum(bool(each.strip()) for each in cells)


def _quotes_are_text(source: Source, separator: str, start: int, width: int) -> bool:
    """Tab-separated files, GLUE's among them, often have no quoting, and a quote there would merge rows."""
    if separator not in ("\t", _NO_SEPARATOR):
        return False
    stray, uneven = False, 0
    for _, cells in _rows(source, separator, start, quoted=False):
        uneven += len(cells) != width and _filled(cells) > 0
        stray = stray or any('"' in each and not _WELL_QUOTED.fullmatch(each) for each in cells)
    if not stray or (width > 1 and not uneven):
        return stray
    try:  # The quotes may enclose line breaks or tabs.
        rows = _rows(source, separator, start, quoted=True)
        return sum(len(cells) != width and _filled(cells) > 0 for _, cells in rows) >= max(uneven, 1)
    except UsageError:
        return True


def _rows(source: Source, separator: str, start: int, quoted: bool) -> Iterator[Row]:
    lines, number = islice(source.lines(), start, None), start
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    try:
        reader = csv.reader(lines, delimiter=separator, quoting=quoting, strict=True, skipinitialspace=quoted)
        for number, cells in enumerate(reader, start + 1):
            yield number, cells
    except csv.Error as error:
        raise UsageError(
            f"{source.name}, row {number + 1}: a quoted cell is not closed properly ({error}). "
            'Inside quotes, write a quote as "".'
        ) from None


def _checked(source: Source, rows: Iterator[Row], names: list[str]) -> Iterator[Row]:
    """Without empty rows, or the headers that joining files leaves behind."""
    width, keys = len(names), [key(each) for each in names]
    padded = None
    for number, cells in rows:
        # Alone in its row, "" is an empty text.
        if not "".join(cells).strip() and (width, len(cells)) != (1, 1):
            continue
        if width > 1 and cells[-1].strip() == names[-1].strip() and [key(each) for each in cells] == keys:
            continue
        padded = len(cells) > width if padded is None else padded
        if len(cells) != width:
            require(
                len(cells) < width or not "".join(cells[width - (not padded) :]).strip(),
                f"{source.name}, row {number}: it has {len(cells)} cells, and the header {width}. "
                "Put quotes around a cell that holds the separator.",
            )
            cells = (cells + [""] * width)[:width]
        yield number, cells
