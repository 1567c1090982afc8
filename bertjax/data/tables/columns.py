"""Finding the columns that a task needs among those that a table has."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from bertjax.errors import UsageError, require

TEXTS = "text", "sentence review comment content message tweet body document utterance input"
"""Obvious names, in tiers. A name from a later tier counts only if there is none from an earlier one."""
LABELS = "label labels gold_label", "class category target sentiment intent is_duplicate quality"
PAIRS = [
    ("text", "text_pair"),
    *((f"{stem}1", f"{stem}2") for stem in ("text", "sentence", "question", "sent")),
    *((f"{stem}_a", f"{stem}_b") for stem in ("text", "sentence")),
    ("premise", "hypothesis"),
    ("#1 String", "#2 String"),
    *((a, b) for a in ("question", "query") for b in ("sentence", "passage", "document")),
]
_OWN = {"text", "textpair", "label", "question", "context", "answers", "choices", "tokens", "entities"}
"""bertjax's own names, as keys. A list of texts or pairs has the first two."""


@lru_cache(maxsize=4096)
def key(name: object) -> str:
    """A column's name without letter case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", str(name).casefold())


@dataclass(frozen=True)
class Columns:
    """A table's column names. Its methods give keys."""

    table: str
    names: Sequence[str]
    seen: Sequence[str] = ()
    """The keys that were `noticed` in the model's training data."""
    noticed: set[str] = field(default_factory=set)
    """The keys that a task has asked for and found."""

    @cached_property
    def keys(self) -> list[str]:
        return [key(name) for name in self.names]

    def has(self, *names: str | None) -> bool:
        found = all(name and key(name) in self.keys for name in names)
        if found:
            self.noticed.update(map(key, names))
        return found

    def was_seen(self, *names: str) -> bool:
        return all(key(name) in self.seen for name in names)

    def remembered(self, *names: str, flag: str) -> bool:
        """Has it these columns, which were named in training? Only bertjax's own names may stand in."""
        if self.has(*names) or set(self.keys) <= _OWN:
            return self.has(*names)
        missing = next(name for name in names if not self.has(name))
        raise self.error(f"no column {missing}, which the model was trained on", f" Name one with {flag}.")

    def named(self, name: str) -> str:
        count = self.keys.count(key(name))
        if count != 1:
            raise self.error(f"{'no' if count == 0 else 'more than one'} column {name}")
        return key(name)

    def find(self, given: str | None, *tiers: str, flag: str, remembered: str | None = None) -> str | None:
        """The column that the user named, now or in training, or else the obvious one, if there is one."""
        if given or (remembered and self.remembered(remembered, flag=flag)):
            return self.named(given or str(remembered))
        present = [[name for name in tier.split() if self.has(name)] for tier in tiers]
        trained = next((name for tier in tiers for name in tier.split() if self.was_seen(name)), None)
        if trained and self.has(trained):
            return self.named(trained)
        found = next(filter(None, present), [])
        require(len(found) < 2, f"{self.table} has both {' and '.join(found)}. Choose one with {flag}.")
        if found and trained and self.was_seen(found[0]):  # It was there in training too, and was not read.
            self.remembered(trained, flag=flag)
        return self.named(found[0]) if found else None

    def need(
        self, what: str, given: str | None, *tiers: str, flag: str, remembered: str | None = None
    ) -> str:
        found = self.find(given, *tiers, flag=flag, remembered=remembered)
        if found is None:
            headless = " If that is no header, give one with --header." if flag == "--text-column" else ""
            raise self.error(f"no obvious column for {what}", f" Name it with {flag}.{headless}")
        return found

    def error(self, lack: str, advice: str = "") -> UsageError:
        shown = ", ".join(repr(str(name)[:40]) for name in self.names[:40])
        return UsageError(f"{self.table} has {lack}. Its columns are {shown or 'none'}.{advice}")
