"""Rows that cannot be used: all are reported at once, or all are left out and counted."""

from collections.abc import Callable, Iterable

from bertjax.data.finetuning.examples import Example
from bertjax.errors import UsageError
from bertjax.messages import counted, log

_MOST_LISTED = 50


class BadRows:
    def __init__(self, skip: bool = False) -> None:
        self._skip, self._count = skip, 0
        self._listed: list[str] = []
        self._reason = ""

    def add(self, message: str) -> None:
        """`message` starts with the row's place."""
        self._count += 1
        if len(self._listed) < _MOST_LISTED:
            place, _, reason = message.partition(": ")
            self._listed.append(f"{place}: the same." if self._listed and reason == self._reason else message)
            self._reason = reason

    def sifted[Result](self, examples: Iterable[Example], use: Callable[[Example], Result]) -> list[Result]:
        """What `use` gives for each example. One for which it raises a UsageError is a bad row."""
        results = []
        for example in examples:
            try:
                results.append(use(example))
            except UsageError as error:
                self.add(str(error))
        return results

    def passing(self, examples: Iterable[Example], check: Callable[[Example], object]) -> list[Example]:
        def checked(example: Example) -> Example:
            check(example)
            return example

        return self.sifted(examples, checked)

    def settle(self) -> None:
        """Reports those found since the last call: as an error, unless they are to be skipped."""
        count, listed = self._count, self._listed
        self._count, self._listed = 0, []
        if not count:
            return
        rows = counted(count, "bad row")
        lines = "".join(f"\n  {problem}" for problem in listed)
        if count > len(listed):
            lines += f"\n  ... and {count - len(listed):,} more."
        if not self._skip:
            raise UsageError(f"found {rows}. Mend such rows, or leave them out with --skip-bad-rows.{lines}")
        log.warning("left out %s:%s", rows, lines)
