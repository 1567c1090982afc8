"""Keeps orbax's tracebacks off the screen. Each of its errors is also raised, and reported once."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def quietly() -> Iterator[None]:
    """After an error, orbax drops its other reads and writes. Hundreds of them complain, even much later.

    So the filters stay if the block fails. They pass on whatever is not orbax's.
    """
    logger, report = logging.getLogger("absl"), sys.unraisablehook
    level = logger.level

    def report_others(event: Any) -> None:
        if not _is_abandoned_task(event):
            report(event)

    def not_from_orbax(record: logging.LogRecord) -> bool:
        return "orbax" not in record.getMessage()

    logger.setLevel(logging.CRITICAL)
    sys.unraisablehook = report_others
    logging.getLogger("asyncio").addFilter(not_from_orbax)
    try:
        yield
    finally:
        logger.setLevel(level)
    logging.getLogger("asyncio").removeFilter(not_from_orbax)
    if sys.unraisablehook is report_others:
        sys.unraisablehook = report


def _is_abandoned_task(event: Any) -> bool:
    source = getattr(getattr(event.object, "cr_code", None), "co_filename", "")
    # TensorStore's threads report to a loop that is gone. No Python object stands behind them.
    from_python = event.object is not None or "deallocator" in (event.err_msg or "")
    return "orbax" in source or (not from_python and str(event.exc_value) == "Event loop is closed")
