"""Work that the runs of one study have in common, such as a compiled step, done once."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

Result = TypeVar("Result")
_kept: ContextVar[dict[Hashable, Any] | None] = ContextVar("kept", default=None)


@contextmanager
def between_runs() -> Iterator[None]:
    """Only within this block is anything kept, so nothing outlives a change to files or functions."""
    token = _kept.set({})
    try:
        yield
    finally:
        _kept.reset(token)


def reused(key: Hashable, make: Callable[[], Result]) -> Result:
    """`key` must name all that the result depends on."""
    if (kept := _kept.get()) is None:
        return make()
    if key not in kept:
        kept[key] = make()
    return kept[key]
