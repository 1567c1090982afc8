"""CSV and TSV files as people save them: with any common separator, quoted or not, under a title."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from bertjax.data.columns import key
from bertjax.data.sources import MAX_LINE, Source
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
    if any(each.strip(_SEPARATORS + " \n") for each in top[: max(start - 1, 0)]):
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
            (number, next(csv.reader([line.rstrip("\n")], delimiter=separator)))
            for number, line in enumerate(top, 1)
            if line.strip(_SEPARATORS + " \n")
        ]
        for separator in _SEPARATORS
    }
    recognised = [
        (separator, number, cells)
        for separator, rows in readings.items()
        for number, cells in rows
        if not header and suffices(cells)
    ]
    if recognised:
        return max(recognised, key=lambda each: (_filled(each[2]), len(each[2]), -each[1]))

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
    if header or (len(cells) == len(usual_header) and any(each.strip().isdigit() for each in cells)):
        return separator, 0, list(header or usual_header)
    return separator, number, cells


def _filled(cells: list[str]) -> int:
    return sum(bool(each.strip()) for each in cells)


def _quotes_are_text(source: Source, separator: str, start: int, width: int) -> bool:
    """Tab-separated files, GLUE's among them, often have no quoting, and a quote there would merge rows."""
    if separator not in ("\t", _NO_SEPARATOR):
        return False
    stray, ragged = False, width == 1
    for _, cells in _rows(source, separator, start, quoted=False):
        ragged |= len(cells) != width and _filled(cells) > 0
        stray = stray or any('"' in each and not _WELL_QUOTED.fullmatch(each) for each in cells)
    if not (stray and ragged):
        return stray
    try:  # The quotes may enclose line breaks or tabs.
        return any(
            len(cells) != width and _filled(cells) for _, cells in _rows(source, separator, start, True)
        )
    except UsageError:
        return True


def _rows(source: Source, separator: str, start: int, quoted: bool) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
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
    for number, cells in rows:
        if not "".join(cells).strip():
            continue
        if width > 1 and cells[-1].strip() == names[-1].strip() and [key(each) for each in cells] == keys:
            continue
        if len(cells) != width:
            require(
                not "".join(cells[width:]).strip(),
                f"{source.name}, row {number}: it has {len(cells)} cells, and the header {width}. "
                "Put quotes around a cell that holds the separator.",
            )
            cells = (cells + [""] * width)[:width]
        yield number, cells
