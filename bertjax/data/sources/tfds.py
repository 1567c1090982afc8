"""Prepared TensorFlow Datasets, read without TensorFlow. Each of a split's files is one source."""

import os
import re
import shlex
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from itertools import islice
from typing import Any

from etils.epath import Path

from bertjax.data.sources.opening import Source
from bertjax.data.tables.cells import declared, with_class_names
from bertjax.errors import UsageError, require
from bertjax.system.files import as_path, is_local

PREFIX = "tfds:"
_NAME = re.compile(r"tfds:(?P<dataset>[^:]+(?::[\d*]+\.[\d*]+\.[\d*]+)?)(?::(?P<split>.+))?")
_HELD_OUT = "validation"
_BATCH = 256


def held_out(given: Any) -> Any:
    """The same names, but a dataset without a split stands for its validation split."""
    if isinstance(given, list | tuple):
        return [held_out(source) if isinstance(source, str | os.PathLike) else source for source in given]
    parts = isinstance(given, str | os.PathLike) and _NAME.fullmatch(os.fspath(given))
    return f"{parts[0]}:{_HELD_OUT}" if parts and not parts["split"] else given


def sources(name: str) -> list[Source]:
    from tensorflow_datasets.core import constants, read_only_builder, registered

    if not (parts := _NAME.fullmatch(name)):
        raise UsageError(f"{name} names no dataset. Write tfds:NAME or tfds:NAME:SPLIT.")
    dataset, split = parts["dataset"], parts["split"] or "train"
    folder = os.fspath(as_path(constants.get_default_data_dir()))
    try:
        builder = read_only_builder.builder_from_files(dataset, data_dir=folder)
    except (registered.DatasetNotFoundError, ValueError):
        script = "import sys, tensorflow_datasets as tfds; tfds.data_source(sys.argv[1])"
        raise UsageError(
            f"{dataset} is not prepared in {folder}. Name the folder that holds it in TFDS_DATA_DIR, or "
            f"download it (the largest need Apache Beam):\n  {shlex.join(['python', '-c', script, dataset])}"
        ) from None
    try:
        files = builder.info.splits[split].file_instructions
    except (KeyError, ValueError, AssertionError):
        raise UsageError(
            f"{dataset} has no split {split}. It has {', '.join(builder.info.splits)}."
        ) from None
    kind = getattr(builder.info.file_format, "value", "tfrecord")
    require(kind in _READERS, f"{dataset} is stored as {kind}, and bertjax reads {', '.join(_READERS)}.")
    found = []
    for shard in files:
        path, rows = as_path(shard.filename), range(shard.skip, shard.skip + shard.take)
        require(path.exists(), f"{path}, a part of {dataset}, is missing.")
        records = partial(_records, os.fspath(builder.data_dir), kind, path, rows)
        size, file = path.stat().length * len(rows) // max(shard.examples_in_shard, 1), os.fspath(path)
        found.append(Source(file, file, partial(path.open, "rb"), size, records=records, rows=rows))
    return found


def _tfrecord(file: str) -> Iterator[bytes]:
    from grain.experimental import TFRecordIterDataset

    return iter(TFRecordIterDataset(file))


def _array_record(file: str) -> Iterator[bytes]:
    from array_record.python.array_record_module import ArrayRecordReader

    reader = ArrayRecordReader(file)
    count = reader.num_records()
    for start in range(0, count, _BATCH):
        yield from reader.read(start, min(start + _BATCH, count))
    reader.close()


def _parquet(file: str) -> Iterator[bytes]:
    # TFDS's own reader would hold the whole split in memory.
    from pyarrow.parquet import ParquetFile

    for batch in ParquetFile(file, pre_buffer=False).iter_batches(_BATCH):
        yield from batch.column(0).to_pylist()


_READERS: dict[str, Callable[[str], Iterator[bytes]]] = {
    "tfrecord": _tfrecord,
    "array_record": _array_record,
    "parquet": _parquet,
}


@cache
def _features(folder: str) -> Any:
    from tensorflow_datasets.core.features import FeatureConnector

    return FeatureConnector.from_config(folder)


@contextmanager
def _local(path: Path) -> Iterator[str]:
    if is_local(path):
        yield os.fspath(path)
        return
    with tempfile.TemporaryDirectory() as scratch:
        path.copy(copy := os.path.join(scratch, path.name))
        yield copy


def _records(folder: str, kind: str, path: Path, rows: range) -> Iterator[Any]:
    from google.protobuf.message import DecodeError

    features, count = _features(folder), 0
    classes = {
        name: declared(feature.names) for name, feature in features.items() if getattr(feature, "names", None)
    }
    try:
        with _local(path) as file:
            for serialized in islice(_READERS[kind](file), rows.start, rows.stop):
                record = _plain(features.deserialize_example_np(serialized))
                count += 1
                yield record | {
                    name: with_class_names(record[name], names) for name, names in classes.items()
                }
    except (ValueError, RuntimeError, OSError, MemoryError, OverflowError, DecodeError) as error:
        raise UsageError(f"{path} is damaged: {error!s:.200}") from None
    require(count == len(rows), f"{path} is cut short: it gave {count:,} of {len(rows):,} records.")


def _plain(value: Any) -> Any:
    """Python's own types, for NumPy's and for bytes."""
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.decode() if isinstance(value, bytes) else value
