"""Keeps orbax's tracebacks off the screen. Each of its errors is also raised, and reported once."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any


@contextmanager
def quietly() -> Iterator[None]:
    _ignore_abandoned_tasks()
    logger = logging.getLogger("absl")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


@cache
def _ignore_abandoned_tasks() -> None:
    """After an error, orbax drops its other reads and writes. Hundreds of them complain, even much later."""
    report = sys.unraisablehook

    def report_others(event: Any) -> None:
        source = getattr(getattr(event.object, "cr_code", None), "co_filename", "")
        if "orbax" not in source and str(event.exc_value) != "Event loop is closed":
            report(event)

    sys.unraisablehook = report_others
    logging.getLogger("asyncio").addFilter(lambda record: "orbax" not in record.getMessage())
