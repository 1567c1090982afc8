"""SIGTERM and Ctrl-C, put off until the run has saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn


@dataclass
class Caught:
    number: int = 0


@contextmanager
def deferred() -> Iterator[Caught]:
    """Notes a signal for later. Only a second Ctrl-C acts at once, since schedulers repeat SIGTERM."""
    caught = Caught()

    def note(number: int, _: object) -> None:
        if number == caught.number == signal.SIGINT:
            raise KeyboardInterrupt
        caught.number = number

    handled = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in handled}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def obey(number: int) -> NoReturn:
    """With the status that the signal would have given, so that a script does not go on to its next line."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
