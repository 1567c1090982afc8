"""One file of text or records, compressed or not."""

import bz2
import gzip
import hashlib
import io
import lzma
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any

from bertjax.errors import UsageError

MAX_LINE = 2**24


def _open_zstd(stream: IO[bytes]) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(stream, "zstd")


_DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}


def suffix_of(name: str) -> str:
    """In lower case, and not a compression's."""
    stem, last = os.path.splitext(name.lower())
    return os.path.splitext(stem)[1] if last in _DECOMPRESSORS else last


@dataclass(frozen=True)
class Source:
    """Two sources are equal if they are the same rows of the same file."""

    identity: str
    name: str = field(compare=False)
    open_bytes: Callable[[], IO[bytes]] = field(compare=False)
    size: int
    encoding: str = "utf-8"
    documents: str | None = None
    """What a document is, where the source knows."""
    records: Callable[[], Iterator[Any]] | None = field(default=None, compare=False)
    """Reads a file that only its own library can."""
    rows: range | None = None
    """Those of the file's records that it gives."""

    @property
    def suffix(self) -> str:
        return suffix_of(self.name)

    def digest(self) -> str:
        """Of all that decides its text."""
        with self.open_bytes() as stream:
            digest = hashlib.sha256(f"{self.suffix} {self.rows}".encode())
            while block := stream.read(2**20):
                digest.update(block)
        return digest.hexdigest()

    @contextmanager
    def open(self, newline: str | None = None) -> Iterator[IO[str]]:
        decompress = _DECOMPRESSORS.get(os.path.splitext(self.name)[1].lower(), lambda stream: stream)
        try:
            with (
                self.open_bytes() as stream,
                io.TextIOWrapper(decompress(stream), self.encoding, newline=newline) as text,
            ):
                yield text
        except UnicodeError:
            raise self.undecodable() from None
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise UsageError(f"{self.name} is damaged or unreadable: {error}.") from None

    def beginning(self) -> str:
        """Its first two lines, or their start."""
        with self.open() as text:
            start = text.readline(4096) + text.readline(4096)
        # UTF-16 and binary files can pass for UTF-8, but they show a NUL at once. Later ones are noise.
        if "\0" in start:
            raise self.undecodable()
        return start.removeprefix("\ufeff")

    def lines(self, limit: int = MAX_LINE) -> Iterator[str]:
        """With their ends as they are, and without the byte-order marks that joining files leaves."""
        with self.open(newline="") as text:
            for number, line in enumerate(iter(partial(text.readline, limit + 1), ""), 1):
                if len(line) > limit:
                    raise UsageError(f"{self.name}, line {number}: it has over {limit:,} characters.")
                if number == 1 and "\0" in line:
                    raise self.undecodable()
                yield line.removeprefix("\ufeff")

    def undecodable(self) -> UsageError:
        return UsageError(
            f"{self.name} is not {self.encoding} text. If it is text, give its --encoding (such as "
            "utf-16, cp1252, shift_jis or, from Windows, cp932). To pretrain, run prepare with it first."
        )


def no_text(sources: list[Source]) -> UsageError:
    others = ", nor do the other files" if len(sources) > 1 else ""
    return UsageError(f"{sources[0].name} holds no text{others}.")
