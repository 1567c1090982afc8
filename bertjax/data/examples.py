"""One example of a task, the cells that it is made from, and the split of many into training and dev."""

import ast
import hashlib
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from numbers import Number
from typing import Any, NamedTuple

from bertjax.errors import UsageError, require

MAX_TEXT_CHARACTERS = 2**22
DEV_SHARE, MAX_DEV_EXAMPLES = 0.1, 5000
_HALF_EMOJI = re.compile("[\ud800-\udfff]")

Characters = tuple[int, int]
"""From the first to just before the second."""


class Example(NamedTuple):
    place: str
    """Where it is from, for messages."""
    texts: tuple[str, ...]
    label: Any = None
    """In the task's own form."""
    id: Any = None
    words: Sequence[Characters] | None = None
    """Where the words are, if the text came cut into words."""


def is_missing(cell: Any) -> bool:
    """Empty, or how Python or pandas says so. The words NA and null are text."""
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or (isinstance(cell, float) and math.isnan(cell)) or type(cell).__name__ == "NAType"


def as_text(cell: Any, limit: int | None = MAX_TEXT_CHARACTERS) -> str:
    if isinstance(cell, str):
        if limit and len(cell) > limit:
            raise UsageError(f"the text has over {limit:,} characters. Cut it into parts.")
        # JSON can hold half of an emoji, which is not text.
        return cell if cell.isascii() else _HALF_EMOJI.sub("\ufffd", cell)
    if is_missing(cell):
        return ""
    require(isinstance(cell, Number), f"expected a text, not {cell!r:.60}.")
    return str(cell)


def list_in(cell: Any, what: str) -> list[Any]:
    cell = unpacked(cell)
    require(isinstance(cell, list | tuple), f"the {what} should be a list, not {cell!r:.60}.")
    return list(cell)


def unpacked(cell: Any) -> Any:
    """A spreadsheet holds a list or a dict as JSON or, if pandas wrote it, as Python shows it."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        for parse in json.loads, ast.literal_eval:
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(cell.strip())
    return cell.tolist() if hasattr(cell, "tolist") else cell


def chunks(examples: Iterable[Example], characters: int) -> Iterator[list[Example]]:
    chunk, size = [], 0
    for example in examples:
        chunk.append(example)
        size += 16 + sum(map(len, example.texts))  # Even an empty text takes room.
        if size >= characters:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def fingerprint(examples: Iterable[Example]) -> str:
    """Of what the examples say, not of how their file was saved."""
    digest = hashlib.sha256()
    for example in examples:
        digest.update(ascii((example.texts, example.label)).encode())
    return digest.hexdigest()[:16]


def hold_out(
    examples: list[Example], subject: Callable[[Example], str], needs: Callable[[Example], Iterable[Hashable]]
) -> tuple[list[Example], list[Example]]:
    """Training and dev examples, by a hash of their `subject`, so that no subject is on both sides.

    Each label that an example `needs` to have been learnt stays in the training part.
    """
    groups: dict[str, list[Example]] = {}
    for example in examples:
        groups.setdefault(subject(example), []).append(example)
    labels = {name: {label for each in group for label in needs(each)} for name, group in groups.items()}
    left = Counter(label for each in labels.values() for label in each)
    held: set[str] = set()
    room = min(math.ceil(DEV_SHARE * len(examples)), MAX_DEV_EXAMPLES)
    for name in sorted(groups, key=lambda each: hashlib.sha256(each.encode()).digest()):
        if room <= 0:
            break
        if 2 * len(groups[name]) <= len(examples) and all(left[label] > 1 for label in labels[name]):
            held.add(name)
            room -= len(groups[name])
            left.subtract(labels[name])
    require(held, f"the {len(examples)} training examples are too few to hold some out. Give --dev.")
    return (
        [each for each in examples if subject(each) not in held],
        [each for each in examples if subject(each) in held],
    )
