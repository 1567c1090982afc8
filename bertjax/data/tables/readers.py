"""Files, and Python's lists, data frames and datasets, as streams of records."""

import csv
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, starmap
from typing import Any, Literal, NamedTuple

from bertjax.config.settings import TextSettings
from bertjax.data.sources.finding import find_sources, is_name
from bertjax.data.sources.opening import MAX_LINE, Source
from bertjax.data.tables.annotations import plain_record
from bertjax.data.tables.cells import declared, is_missing, with_class_names
from bertjax.data.tables.columns import Columns, key
from bertjax.data.tables.conll import read_conll
from bertjax.data.tables.delimited import is_table, read_delimited
from bertjax.data.tables.json_records import Placed, numbered, read_json_records, records_in
from bertjax.errors import UsageError, require
from bertjax.messages import log

_PARQUET, _JSON, _SPREADSHEET = (".parquet", ".pq"), (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")
TABLE_SUFFIXES = _PARQUET + _JSON + _SPREADSHEET
_SPLIT = re.compile(
    r"(?<![a-z])(train(?:ing)?|dev|eval|val(?:id(?:ation)?)?|test(?:ing|[ab])?)(?:set|data)?(?![a-z])"
)
JSON_RECORD = re.compile(r'\s*\[?\s*\{\s*"[^"]*"\s*:')
_LIST_CELL = re.compile(r'[,;\t]"?\[[][{"\']')

Plain = Literal["lines", "delimited", "conll"]
Record = dict[str, Any]
"""Cells by the `key` of their column."""


class Table(NamedTuple):
    columns: Columns
    records: Iterator[tuple[str, Record | UsageError]]
    """Each after its place. A UsageError stands for one that could not be read."""


class Expected(NamedTuple):
    """What a task can tell the readers."""

    plain: Plain
    suffices: Callable[[Columns], bool]
    usual_header: Sequence[str] = ()
    labelled: bool = False
    listed: Sequence[str] = ("text", "text_pair")
    """The columns of a record that is a list. If there is one, it holds the whole list."""
    in_step: bool = False
    """Is there an output for each row, which users may lay beside their table?"""


def read_tables(data: Any, settings: TextSettings, expected: Expected) -> Iterator[Table]:
    """`data` is a file, folder or glob, a list of those, or records in Python."""
    # Among labelled data a string can only be a file's name.
    kinds = (str, os.PathLike) if expected.labelled else os.PathLike
    several = isinstance(data, list | tuple) and data and all(isinstance(item, kinds) for item in data)
    if several or is_name(data):
        names = data if several else [data]
        found = find_sources(names, settings.encoding)
        for corpus in found.corpora:
            raise UsageError(f"{corpus} is a prepared corpus, which is only for pretraining.")
        if expected.labelled:
            _require_one_split(names, found.sources)
        for source in found.sources:
            yield read_table(source, source.suffix, settings, expected)
    else:
        table = python_table(data, expected.listed)
        yield table._replace(records=starmap(_without_missing, table.records)) if expected.in_step else table


def _without_missing(place: str, record: Record | UsageError) -> tuple[str, Record | UsageError]:
    """In Python, None and NaN are not empty texts: they show that a text was lost on the way."""
    if isinstance(record, UsageError):
        return place, record
    return place, {
        name: cell for name, cell in record.items() if isinstance(cell, str) or not is_missing(cell)
    }


def _require_one_split(names: Sequence[Any], sources: list[Source]) -> None:
    """A dataset's folder would mix what is scored into what is learnt. So would the shell's `data/*`.

    Training and dev files that are named one by one may be joined.
    """
    splits, folder = {}, os.path.commonpath([os.path.abspath(source.name) for source in sources])
    for source in sources:
        if words := _SPLIT.findall(os.path.relpath(source.name, folder).lower()):
            splits[words[-1][:3].replace("val", "dev").replace("eva", "dev")] = source.name
    one_by_one = len(names) >= len(sources)
    require(
        len(splits) < 2 or (one_by_one and not splits.keys() >= {"tra", "tes"}),
        f"{' '.join(map(os.fspath, names)):.200} holds several splits: {', '.join(splits.values())}. "
        "Name one of them.",
    )


def accepted_by(use: Callable[[Columns], object]) -> Callable[[Columns], bool]:
    """For `Expected.suffices`: whether `use` raises no UsageError."""

    def suffices(columns: Columns) -> bool:
        try:
            use(columns)
        except UsageError:
            return False
        return True

    return suffices


def _stop(message: str) -> None:
    raise UsageError(message) from None


def parsed[Parsed](
    table: Table,
    parser: Callable[[Columns], Callable[[str, Record], Parsed]],
    bad_row: Callable[[str], None] = _stop,
) -> Iterator[Parsed]:
    """Each record through the function that `parser` gives. `bad_row` is told of errors, with their place."""
    parse = None
    for place, record in table.records:
        where = f"{table.columns.table}, {place}"
        if isinstance(record, UsageError):
            bad_row(f"{where}: {record}")
            continue
        parse = parse or parser(table.columns)  # Empty JSON has no columns.
        try:
            yield parse(where, record)
        except UsageError as error:
            bad_row(f"{where}: {error}")


def python_table(data: Any, listed: Sequence[str]) -> Table:
    features: Any = getattr(getattr(data, "features", None), "to_dict", dict)()
    return _table("the data", _in_python(data), features, listed)


def read_table(source: Source, suffix: str, settings: TextSettings, expected: Expected) -> Table:
    if source.records or suffix in _PARQUET + _JSON:
        require(not settings.header, f"{source.name} names its own columns, so it takes no --header.")
    if source.records:
        return _table(source.name, numbered(source.records()))
    if suffix in _PARQUET:
        return _parquet(source)
    spreadsheet = suffix in _SPREADSHEET
    if suffix in _JSON or (not spreadsheet and not settings.header and JSON_RECORD.match(source.beginning())):
        return _table(source.name, read_json_records(source), listed=expected.listed)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))

    def suffices(cells: list[str]) -> bool:
        return expected.suffices(Columns(source.name, cells))

    lists_in_cells = spreadsheet and any(map(_LIST_CELL.search, islice(source.lines(), 20)))
    if suffix == ".conll" or (expected.plain == "conll" and not lists_in_cells):
        return _table(
            source.name, read_conll(source, settings.header, getattr(settings, "label_column", None))
        )
    stated = spreadsheet or settings.header or settings.text_column
    if expected.plain == "lines" and not stated and not is_table(source, suffices):
        return _table(source.name, numbered((line.rstrip("\r\n") for line in source.lines()), "line"))
    names, rows = read_delimited(source, suffices, settings.header, expected.usual_header, expected.in_step)
    columns = Columns(source.name, names)

    def record(number: int, cells: list[str] | UsageError) -> tuple[str, Record | UsageError]:
        return f"row {number}", dict(zip(columns.keys, cells, strict=True)) if isinstance(
            cells, list
        ) else cells

    return Table(columns, starmap(record, _telling_gaps(source, rows) if expected.in_step else rows))


def _telling_gaps(source: Source, rows: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    last, told = None, False
    for number, cells in rows:
        if last and number > last + 1 and not told:
            told = True
            log.warning(
                "%s, row %d is a blank line or repeats the header. Those are not rows of the table, and get "
                "no output.",
                source.name,
                last + 1,
            )
        last = number
        yield number, cells


def _table(
    name: str, items: Placed, features: Mapping[str, Any] | None = None, listed: Sequence[str] = ()
) -> Table:
    """`features` are a Hugging Face dataset's, which give names to its numbered classes."""
    classes = {
        column: declared(names)
        for column, kind in (features or {}).items()
        if isinstance(kind, dict) and isinstance(names := kind.get("feature", kind).get("names"), list)
    }

    def cells(item: Any) -> Mapping[str, Any] | UsageError:
        if isinstance(item, Mapping):
            item = (
                {k: with_class_names(v, classes[k]) if k in classes else v for k, v in item.items()}
                if classes
                else item
            )
            return plain_record(item)
        if not isinstance(item, list | tuple):
            return item if isinstance(item, UsageError) else {"text": item}
        values = [item] if len(listed) == 1 else item
        if len(values) != len(listed):
            return UsageError("a list must be a pair of texts. Give labels in a dict.")
        return dict(zip(listed, values, strict=True))

    mappings = ((place, cells(item)) for place, item in items)
    top = list(islice(mappings, 100))
    sound = [record for _, record in top if isinstance(record, Mapping)]
    names = list(sound[0]) if sound else []
    known = set(map(key, names))
    names += {key(name): name for record in sound[1:] for name in record if key(name) not in known}.values()
    paired = "textpair" in map(key, names)

    def record(place: str, given: Mapping[str, Any] | UsageError) -> tuple[str, Record | UsageError]:
        if isinstance(given, UsageError):
            return place, given
        if "text_pair" in given and not paired:
            return place, UsageError("pairs and single texts are mixed.")
        return place, {key(column): cell for column, cell in given.items()}

    return Table(Columns(name, names), starmap(record, chain(top, mappings)))


def _in_python(data: Any) -> Placed:
    if hasattr(data, "itertuples"):  # pandas
        names = list(data.columns)
        data = (dict(zip(names, row, strict=True)) for row in data.itertuples(index=False, name=None))
    elif hasattr(data, "iter_rows"):  # Polars
        data = data.iter_rows(named=True)
    elif hasattr(data, "to_pylist"):  # Arrow
        data = data.to_pylist()
    elif isinstance(data, Mapping):
        return records_in("the data", data)
    require(
        isinstance(data, Iterable) and not isinstance(data, bytes),
        f"expected a file or records, not {data!r:.60}.",
    )
    return numbered(data)


def _parquet(source: Source) -> Table:
    import pyarrow.parquet

    def rows() -> Iterator[Any]:
        """First Hugging Face's notes on the file."""
        try:
            with source.open_bytes() as stream:
                file = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
                yield json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
                for batch in file.iter_batches(1024):
                    yield from batch.to_pylist()
        except (pyarrow.ArrowException, OSError) as error:
            raise UsageError(f"{source.name} is damaged or is not Parquet: {error}") from None

    stream = rows()
    features = next(stream).get("info", {}).get("features")
    return _table(source.name, numbered(stream), features)
