"""Files, and Python's lists, data frames and datasets, as streams of records."""

import csv
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, starmap
from typing import Any, Literal, NamedTuple, TypeVar

from bertjax.data.columns import Columns, key
from bertjax.data.conll import read_conll
from bertjax.data.delimited import Row, read_delimited
from bertjax.data.json_records import Placed, numbered, read_json_records, records_in
from bertjax.data.labels import declared, named
from bertjax.data.source import MAX_LINE, Source
from bertjax.data.sources import find_sources, is_name
from bertjax.errors import UsageError, require
from bertjax.messages import log
from bertjax.settings import TextSettings

_PARQUET, _JSON, _SPREADSHEET = (".parquet", ".pq"), (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")
TABLE_SUFFIXES = _PARQUET + _JSON + _SPREADSHEET
Parsed = TypeVar("Parsed")
_SPLIT = re.compile(r"(?<![a-z])(train(?:ing)?|dev|val(?:id(?:ation)?)?|test)(?![a-z])")
_LIST_CELL = re.compile(r'[,;\t]"?\[[][{"\']')

Plain = Literal["lines", "delimited", "conll"]
Record = dict[str, Any]
"""Cells by the `key` of their column."""


class Table(NamedTuple):
    columns: Columns
    records: Iterator[tuple[str, Record]]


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
    names = (str, os.PathLike) if expected.labelled else os.PathLike
    several = isinstance(data, list | tuple) and data and all(isinstance(each, names) for each in data)
    if several or is_name(data):
        found = find_sources(data if several else [data], settings.encoding)
        for corpus in found.corpora:
            raise UsageError(f"{corpus} is a prepared corpus, which is only for pretraining.")
        if expected.labelled and not several:
            _require_one_split(data, found.sources)
        for source in found.sources:
            yield read_table(source, source.suffix, settings, expected)
    else:
        yield python_table(data, expected.listed)


def _require_one_split(name: object, sources: list[Source]) -> None:
    """A dataset's folder would mix what is scored into what is learnt."""
    splits, shared = {}, os.path.commonpath([each.name for each in sources])
    for source in sources:
        if words := _SPLIT.findall(os.path.relpath(source.name, shared).lower()):
            splits[words[-1][:3].replace("val", "dev")] = source.name
    require(len(splits) < 2, f"{name} holds several splits: {', '.join(splits.values())}. Name one of them.")


def accepted_by(use: Callable[[Columns], object]) -> Callable[[Columns], bool]:
    """For `Expected.suffices`: whether `use` raises no UsageError."""

    def suffices(columns: Columns) -> bool:
        try:
            use(columns)
        except UsageError:
            return False
        return True

    return suffices


def parsed(table: Table, parser: Callable[[Columns], Callable[[str, Record], Parsed]]) -> Iterator[Parsed]:
    """Each record through the function that `parser` gives. Its errors gain the record's place."""
    parse = None
    for place, record in table.records:
        parse = parse or parser(table.columns)  # Empty JSON has no columns.
        try:
            yield parse(where := f"{table.columns.table}, {place}", record)
        except UsageError as error:
            raise UsageError(f"{where}: {error}") from None


def python_table(data: Any, listed: Sequence[str]) -> Table:
    features: Any = getattr(getattr(data, "features", None), "to_dict", dict)()
    return _table("the data", _in_python(data), features, listed)


def read_table(source: Source, suffix: str, settings: TextSettings, expected: Expected) -> Table:
    if source.records:
        return _table(source.name, numbered(source.records()))
    if suffix in _PARQUET:
        return _parquet(source)
    if suffix in _JSON:
        return _table(source.name, read_json_records(source), listed=expected.listed)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))

    def suffices(cells: list[str]) -> bool:
        return expected.suffices(Columns(source.name, cells))

    top, spreadsheet = list(islice(source.lines(), 20)), suffix in _SPREADSHEET
    lists_in_cells = spreadsheet and any(map(_LIST_CELL.search, top))
    if suffix == ".conll" or (expected.plain == "conll" and not lists_in_cells):
        return _table(source.name, read_conll(source, settings.header))
    # A spreadsheet saves tab-separated text as .txt.
    headed = any("\t" in each and suffices(each.split("\t")) for each in top[:1])
    if expected.plain == "lines" and not (spreadsheet or headed or settings.header or settings.text_column):
        return _table(source.name, numbered((each.rstrip("\r\n") for each in source.lines()), "line"))
    names, rows = read_delimited(source, suffices, settings.header, expected.usual_header)
    columns, rows = Columns(source.name, names), _telling_gaps(source, rows) if expected.in_step else rows
    return Table(columns, ((f"row {n}", dict(zip(columns.keys, cells, strict=True))) for n, cells in rows))


def _telling_gaps(source: Source, rows: Iterator[Row]) -> Iterator[Row]:
    last, told = None, False
    for number, cells in rows:
        if last and number > last + 1 and not told:
            told = True
            log.warning(
                "%s, row %d is empty or repeats the header. Such rows get no output, so later outputs do not "
                "line up with the file's rows.",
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

    def cells(place: str, item: Any) -> Mapping[str, Any]:
        if isinstance(item, Mapping):
            return (
                {k: named(v, classes[k]) if k in classes else v for k, v in item.items()} if classes else item
            )
        if not isinstance(item, list | tuple):
            return {"text": item}
        values = [item] if len(listed) == 1 else item
        require(
            len(values) == len(listed),
            f"{name}, {place}: a list must be a pair of texts. Give labels in a dict.",
        )
        return dict(zip(listed, values, strict=True))

    mappings = ((place, cells(place, item)) for place, item in items)
    top = list(islice(mappings, 100))
    names = list(top[0][1]) if top else []
    names += {key(c): c for _, each in top for c in each if key(c) not in map(key, names)}.values()
    columns = Columns(name, names)

    def record(place: str, given: Mapping[str, Any]) -> tuple[str, Record]:
        if "text_pair" in given and not columns.has("text_pair"):
            raise UsageError(f"{name}, {place}: pairs and single texts are mixed.")
        return place, {key(column): cell for column, cell in given.items()}

    return Table(columns, starmap(record, chain(top, mappings)))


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
