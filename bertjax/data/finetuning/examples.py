"""The examples of a task."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

Characters = tuple[int, int]
"""From the first to just before the second."""


class Example(NamedTuple):
    """Its `texts`, and its `label` in the task's own form.

    `place` says where it is from, for messages, and `id` is the user's name for it. If the text came cut
    into `words`, those are their characters.
    """

    place: str
    texts: tuple[str, ...]
    label: Any = None
    id: Any = None
    words: Sequence[Characters] | None = None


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
