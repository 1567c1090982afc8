"""A run's metrics on disk: JSON Lines, and the same numbers for TensorBoard."""

import json
import time
from typing import Any

from etils.epath import Path
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

FILE = "metrics.jsonl"
Record = dict[str, Any]


def read_records(folder: Path) -> list[Record]:
    if not (folder / FILE).exists():
        return []
    # What follows the last newline is a line that was cut off.
    return [json.loads(line) for line in (folder / FILE).read_text().split("\n")[:-1] if line.strip()]


class MetricsLog:
    def __init__(self, folder: Path, step: int) -> None:
        """Drops the records after `step`, since those steps are about to be taken again."""
        kept = [each for each in read_records(folder) if each["step"] <= step]
        self.resumed_from: Record = kept[-1] if kept else {}
        draft = folder / f".{FILE}"
        draft.write_text("".join(json.dumps(each) + "\n" for each in kept))
        draft.replace(folder / FILE)
        self._lines = (folder / FILE).open("a")
        # Not a SummaryWriter: those import PyTorch or TensorFlow wherever one is installed.
        (folder / "tensorboard").mkdir(exist_ok=True)
        self._events = RecordWriter(
            (folder / "tensorboard" / f"events.out.tfevents.{time.time_ns()}").open("wb")
        )
        self._write_event(file_version="brain.Event:2")
        self._write_event(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, record: Record) -> None:
        self._lines.write(json.dumps(record) + "\n")
        self._lines.flush()
        values = [{"tag": name, "simple_value": value} for name, value in record.items() if name != "step"]
        self._write_event(step=record["step"], summary={"value": values})

    def _write_event(self, **fields: Any) -> None:
        self._events.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._events.flush()

    def close(self) -> None:
        self._lines.close()
        self._events.close()
