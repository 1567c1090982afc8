"""Finding the columns that a task needs among those that a table has."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from bertjax.errors import UsageError, require

TEXTS = "text", "sentence review comment content message tweet body document utterance input"
"""Obvious names, in tiers. A name from a later tier counts only if there is none from an earlier one."""
LABELS = "label labels gold_label", "class category target sentiment intent is_duplicate quality"


@lru_cache(maxsize=4096)
def key(name: object) -> str:
    """A column's name without letter case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", str(name).casefold())


@dataclass(frozen=True)
class Columns:
    """A table's column names. Its methods give keys."""

    table: str
    names: Sequence[str]

    @cached_property
    def keys(self) -> list[str]:
        return [key(each) for each in self.names]

    def has(self, *names: str | None) -> bool:
        return all(each and key(each) in self.keys for each in names)

    def named(self, name: str) -> str:
        count = self.keys.count(key(name))
        if count != 1:
            raise self.error(f"{'no' if count == 0 else 'more than one'} column {name}")
        return key(name)

    def find(self, given: str | None, *tiers: str, flag: str, remembered: str | None = None) -> str | None:
        """The column that the user named, now or in training, or else the obvious one, if there is one."""
        chosen = given or (remembered if self.has(remembered) else None)
        if chosen:
            return self.named(chosen)
        for tier in tiers:
            found = [each for each in tier.split() if self.has(each)]
            require(len(found) < 2, f"{self.table} has both {' and '.join(found)}. Choose one with {flag}.")
            if found:
                return self.named(found[0])
        return None

    def need(
        self, what: str, given: str | None, *tiers: str, flag: str, remembered: str | None = None
    ) -> str:
        found = self.find(given, *tiers, flag=flag, remembered=remembered)
        if found is None:
            headless = " If that is no header, give one with --header." * (flag == "--text-column")
            raise self.error(f"no obvious column for {what}", f" Name it with {flag}.{headless}")
        return found

    def error(self, lack: str, advice: str = "") -> UsageError:
        shown = ", ".join(repr(str(each)[:40]) for each in self.names[:40])
        return UsageError(f"{self.table} has {lack}. Its columns are {shown or 'none'}.{advice}")
