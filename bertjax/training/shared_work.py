"""Work that the runs of one study have in common, such as a compiled step, done once."""

from collections.abc import Callable, Hashable
from typing import Any


class SharedWork:
    """A study gives one to all its runs. A run by itself has its own."""

    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}

    def once[Result](self, key: Hashable, make: Callable[[], Result]) -> Result:
        """`key` must name all that the result depends on."""
        if key not in self._results:
            self._results[key] = make()
        return self._results[key]
