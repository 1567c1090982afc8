"""What bertjax tells its user, on stderr. `logging.getLogger("bertjax").setLevel(...)` quietens it."""

import logging
import sys
from collections.abc import Sequence


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up each time, because a progress bar swaps it while it draws.
        prefix = "warning: " if record.levelno == logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


log = logging.getLogger("bertjax")
log.addHandler(_StderrHandler())
log.propagate = False
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def first_few(names: Sequence[str], most: int = 20) -> str:
    return ", ".join([*names[:most], "..."] if len(names) > most else names)
