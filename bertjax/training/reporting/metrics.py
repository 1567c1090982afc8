"""A run's metrics on disk: JSON Lines, and the same numbers for TensorBoard."""

import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from etils.epath import Path
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from bertjax.system import hosts
from bertjax.system.files import is_local, read_json, replace_text, write_json

FILE, _RESULT = "metrics.jsonl", "result.json"
Record = dict[str, Any]
_SECONDS_BETWEEN_UPLOADS = 60


def read_records(folder: Path) -> list[Record]:
    records = []
    for line in (folder / FILE).read_bytes().splitlines() if (folder / FILE).exists() else ():
        with suppress(ValueError):  # A line that a crash or a full disk cut off.
            records.append(json.loads(line))
    return records


def save_result(run: Path, result: Record) -> None:
    if not (run / _RESULT).exists():
        write_json(run / _RESULT, result)


def read_result(run: Path) -> Record | None:
    """The step and scores that a run ended with. None until it has."""
    return read_json(run / _RESULT) if (run / _RESULT).exists() else None


def _numbers(record: Record, prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in record.items():
        if isinstance(value, dict):
            yield from _numbers(value, f"{prefix}{name}/")
        elif not isinstance(value, list):
            yield prefix + name, value


class MetricsLog:
    def __init__(self, folder: Path, kept: list[Record], step: int, bucket: Path | None) -> None:
        """Writes in the local `folder`. Its files are copied to `bucket`, which cannot be appended to."""
        self.earlier = kept
        self.board = folder / "tensorboard"
        self._folder, self._bucket = folder, bucket
        self._uploaded: dict[Path, int] = {}
        self._next_upload = 0.0
        replace_text(folder / FILE, "".join(json.dumps(record) + "\n" for record in kept))
        self._lines = (folder / FILE).open("a")
        # Not a SummaryWriter: those import PyTorch or TensorFlow wherever one is installed.
        self.board.mkdir(exist_ok=True)
        self._events = RecordWriter((self.board / f"events.out.tfevents.{time.time_ns()}").open("wb"))
        self._write_event(file_version="brain.Event:2")
        self._write_event(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, record: Record, at_once: bool) -> None:
        self._lines.write(json.dumps(record) + "\n")
        self._lines.flush()
        values = [{"tag": name, "simple_value": value} for name, value in _numbers(record) if name != "step"]
        self._write_event(step=record["step"], summary={"value": values})
        if self._bucket and (at_once or time.monotonic() > self._next_upload):
            self._upload(self._bucket)

    def _write_event(self, **fields: Any) -> None:
        self._events.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._events.flush()

    def _upload(self, bucket: Path) -> None:
        for file in (root / name for root, _, names in self._folder.walk() for name in names):
            if self._uploaded.get(file) != (size := file.stat().length):
                file.copy(bucket / file.relative_to(self._folder), overwrite=True)
                self._uploaded[file] = size
        self._next_upload = time.monotonic() + _SECONDS_BETWEEN_UPLOADS

    def close(self) -> None:
        self._lines.close()
        self._events.close()
        if self._bucket:
            self._upload(self._bucket)


@contextmanager
def metrics_log(run: Path, step: int) -> Iterator[MetricsLog]:
    """Drops the records after `step`, since those steps are taken again. Only the first host's is kept."""
    first = hosts.is_first()
    kept = [record for record in read_records(run) if record["step"] <= step] if first else []
    with tempfile.TemporaryDirectory() as scratch:
        folder = run if first and is_local(run) else Path(scratch)
        with closing(MetricsLog(folder, kept, step, run if first and not is_local(run) else None)) as metrics:
            yield metrics
