"""A run's metrics on disk: JSON Lines, and the same numbers for TensorBoard."""

import json
import os
from functools import cached_property
from typing import Any

from etils.epath import Path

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
        self.records = [each for each in read_records(folder) if each["step"] <= step]
        self._folder = folder
        self._first_step = step + 1
        draft = folder / f".{FILE}"
        draft.write_text("".join(json.dumps(each) + "\n" for each in self.records))
        draft.replace(folder / FILE)

    @cached_property
    def _board(self) -> Any:
        from tensorboardX import SummaryWriter

        return SummaryWriter(
            os.fspath(self._folder / "tensorboard"), purge_step=self._first_step, flush_secs=10
        )

    def write(self, record: Record) -> None:
        self.records.append(record)
        with (self._folder / FILE).open("a") as file:
            file.write(json.dumps(record) + "\n")
        for name in record.keys() - {"step"}:
            self._board.add_scalar(name, record[name], record["step"])

    def close(self) -> None:
        if "_board" in vars(self):
            self._board.close()
