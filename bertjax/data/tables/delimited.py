"""CSV and TSV files as people save them: with any common separator, quoted or not, under a title."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import count, islice
from typing import Any, NamedTuple

from bertjax.data.sources.opening import Source
from bertjax.data.tables.columns import key
from bertjax.errors import UsageError, require
from bertjax.messages import log

Row = tuple[int, list[str]]
"""Its number, as a spreadsheet shows it, and its cells."""

_SEPARATORS = "\t,;|"
_NO_SEPARATOR = "\0"  # Which no text holds.
_TOP_LINES, _TOP_CHARACTERS = 50, 2**18
_WELL_QUOTED = re.compile(r'"(?:[^"]|"")*+"')


def read_delimited(
    source: Source,
    suffices: Callable[[list[str]], bool],
    header: Sequence[str],
    usual_header: Sequence[str],
    in_step: bool,
) -> tuple[list[str], Iterator[tuple[int, list[str] | UsageError]]]:
    """The column names and the rows. `suffices` recognises the header among the first rows.

    A file has no header if the user gives one. `usual_header` is for a task whose published files have none.
    With `in_step`, a row of empty cells is kept.
    """
    top = _top(source)
    require(any(map(str.strip, top)), f"{source.name} is empty.")
    separator, start, names = _find_header(source, top, suffices, header, usual_header)
    if any(line.strip(_SEPARATORS + " \r\n") for line in top[: max(start - 1, 0)]):
        log.info("Skipped what stands above the header, on line %d of %s.", start, source.name)
    # Under one name, a separator is part of the text.
    separator = separator if len(names) > 1 else _NO_SEPARATOR
    quoted = not _quotes_are_text(source, separator, start, len(names))
    rows = _rows(source, separator, start, quoted)
    rows = _with_inner_blanks(rows) if in_step and len(names) == 1 else rows
    return names, _checked(rows, names, in_step)


def is_table(source: Source, suffices: Callable[[list[str]], bool]) -> bool:
    """For a file that might as well hold a text on each line: has it a header of several columns?"""
    top = _top(source)
    header = _recognised(top, _readings(top), suffices)
    if header is None or _filled(header.cells) < 2:
        return False
    if header.number == 1 and header.separator == "\t":
        return True
    return _rows_agree(top, header) and _is_header(source, top, header, lines_presumed=True)


class _Header(NamedTuple):
    separator: str
    number: int
    cells: list[str]


def _top(source: Source) -> list[str]:
    """The first lines, or their starts: so an open quote among them stays within csv's limit for a cell."""
    lines = islice(source.lines(), _TOP_LINES)
    return [line if len(line) <= _TOP_CHARACTERS else line[:_TOP_CHARACTERS] + "\n" for line in lines]


def _readings(top: list[str]) -> dict[str, list[Row]]:
    """The lines that hold something, cut at each separator."""
    return {
        separator: [
            (number, next(csv.reader([line.rstrip("\r\n")], delimiter=separator)))
            for number, line in enumerate(top, 1)
            if line.strip(_SEPARATORS + " \r\n")
        ]
        for separator in _SEPARATORS
    }


def _recognised(
    top: list[str], readings: dict[str, list[Row]], suffices: Callable[[list[str]], bool]
) -> _Header | None:
    """The first row with the right names. One of several cells comes before one that may be a title."""
    headers = [
        _Header(separator, number, cells)
        for separator, rows in readings.items()
        for number, cells in rows
        if suffices(cells) and _heads_the_table(top, separator, number, dict(rows), suffices)
    ]
    return min(headers, key=lambda h: (_filled(h.cells) < 2, h.number, -len(h.cells)), default=None)


def _rows_agree(top: list[str], header: _Header) -> bool:
    below = csv.reader(top[header.number :], delimiter=header.separator)
    widths = [len(row) == len(header.cells) for row in below if _filled(row)]
    return 2 * sum(widths) > len(widths)


def _is_header(source: Source, top: list[str], header: _Header, lines_presumed: bool) -> bool:
    """Or is it a text such as "sorry, comment", in a file of one column? Three signs speak for that."""
    like_prose = any(cell.startswith(" ") for cell in header.cells[1:]) and not any(
        key(cell) == "text" for cell in header.cells
    )
    lines_above = sum(bool(line.strip(_SEPARATORS + " \r\n")) for line in top[: header.number - 1])
    signs = lines_presumed + like_prose + (lines_above > 1)
    require(
        signs != 2,
        f"{source.name}, line {header.number} may be a header or a text. If it is a header, save the table "
        "as CSV with nothing above it. If the file has one column, quote its texts or give --header text.",
    )
    return signs < 2


def _find_header(
    source: Source,
    top: list[str],
    suffices: Callable[[list[str]], bool],
    header: Sequence[str],
    usual_header: Sequence[str],
) -> tuple[str, int, list[str]]:
    """The separator, the number of lines before the data, and the names."""
    readings = _readings(top)
    if found := None if header else _recognised(top, readings, suffices):
        number, first = readings[found.separator][0]
        may_be_a_text = (
            found.number > number and _filled(found.cells) > 1 and _any_suffices(found.cells, suffices)
        )
        if may_be_a_text and not _is_header(source, top, found, lines_presumed=suffices(first)):
            return found.separator, number, first
        return found

    def agreeing(separator: str) -> list[Row]:
        widths = Counter(len(cells) for _, cells in readings[separator] if len(cells) > 1)
        return [row for row in readings[separator] if widths and len(row[1]) == widths.most_common(1)[0][0]]

    separator = max(_SEPARATORS, key=lambda reading: len(agreeing(reading)))
    rows = (
        agreeing(separator)
        if 2 * len(agreeing(separator)) > len(readings[separator])
        else readings[separator]
    )
    require(rows, f"{source.name} is empty.")
    number, cells = next((row for row in rows if _filled(row[1]) > 1), rows[0])
    if header:
        return separator, 0, list(header)
    if len(cells) == len(usual_header) and any(cell.strip().isdigit() for cell in cells):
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
    if number == min(rows) or not _any_suffices(cells, suffices):
        return True
    under_a_title = _filled(rows.get(number - 1, [])) < _filled(cells)
    return under_a_title and (len(cells) == 1 or _rows_agree(top, _Header(separator, number, cells)))


def _any_suffices(cells: list[str], suffices: Callable[[list[str]], bool]) -> bool:
    return any(suffices([cell]) for cell in cells)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _quotes_are_text(source: Source, separator: str, start: int, width: int) -> bool:
    """Tab-separated files, GLUE's among them, often have no quoting, and a quote there would merge rows."""
    if separator not in ("\t", _NO_SEPARATOR):
        return False
    stray, uneven = False, 0
    for _, cells in _rows(source, separator, start, quoted=False):
        uneven += len(cells) != width and _filled(cells) > 0
        stray = stray or any('"' in cell and not _WELL_QUOTED.fullmatch(cell) for cell in cells)
    if not stray or (width > 1 and not uneven):
        return stray
    try:  # The quotes may enclose line breaks or tabs.
        still_uneven = 0
        for _, cells in _rows(source, separator, start, quoted=True):
            if isinstance(cells, UsageError):
                return True
            still_uneven += len(cells) != width and _filled(cells) > 0
        return still_uneven >= max(uneven, 1)
    except UsageError:
        return True


def _rows(source: Source, separator: str, start: int, quoted: bool) -> Iterator[Any]:
    """Each row, with a UsageError for the cells of one whose quotes are amiss within its line."""
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    lines = islice(source.lines(), start, None)
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, strict=True, skipinitialspace=quoted)
    for number in count(start + 1):
        lines_read = reader.line_num
        try:
            yield number, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            problem = f'a quoted cell is not closed properly ({error}). Inside quotes, write a quote as "".'
            # Past its line, it has swallowed other rows.
            require(reader.line_num == lines_read + 1, f"{source.name}, row {number}: {problem}")
            yield number, UsageError(problem)


def _with_inner_blanks(rows: Iterator[Row]) -> Iterator[Row]:
    """A spreadsheet saves an empty cell of a single column as a blank line."""
    last = None
    for number, cells in rows:
        last = number - 1 if last is None else last
        if cells:
            yield from ((blank, [""]) for blank in range(last + 1, number))
            yield number, cells
            last = number


def _checked(
    rows: Iterator[Row], names: list[str], keep_empty: bool
) -> Iterator[tuple[int, list[str] | UsageError]]:
    """Without blank lines, or the headers that joining files leaves behind."""
    width, keys = len(names), [key(name) for name in names]
    padded = None
    for number, cells in rows:
        if isinstance(cells, UsageError):
            yield number, cells
            continue
        if not "".join(cells).strip():
            # Alone in its row, "" is an empty text.
            if (width, len(cells)) == (1, 1) or (keep_empty and len(cells) > 1):
                yield number, [""] * width
            continue
        if width > 1 and cells[-1].strip() == names[-1].strip() and [key(cell) for cell in cells] == keys:
            continue
        padded = len(cells) > width and not cells[-1].strip() if padded is None else padded
        if len(cells) > width and "".join(cells[width - (not padded) :]).strip():
            advice = "Put quotes around a cell that holds the separator."
            yield number, UsageError(f"it has {len(cells)} cells, and the header {width}. {advice}")
        else:
            yield number, cells if len(cells) == width else (cells + [""] * width)[:width]
