"""From the names that a user gives to streams of text."""

import bz2
import glob
import gzip
import hashlib
import io
import lzma
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any

from etils.epath import Path

from bertjax.data.corpus import is_corpus
from bertjax.data.demo import demo_text
from bertjax.errors import UsageError, require
from bertjax.files import PathLike, as_path, is_local
from bertjax.messages import log

Sources = PathLike | Iterable[PathLike]
MAX_LINE = 2**24

_DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# Read as plain text, these would give a corpus of field names and markup.
_NOT_PLAIN_TEXT = {".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".html", ".htm", ".xml", ".tar"}
_STRAY = {
    ".png",
    ".jpg",
    ".jpeg",
    ".gif",
    ".svg",
    ".webp",
    ".mp3",
    ".mp4",
    ".wav",
    "thumbs.db",
    "desktop.ini",
    "vocab.txt",
}


@dataclass(frozen=True)
class Source:
    """One file. Two sources are equal if they are the same file."""

    identity: str
    name: str = field(compare=False)
    open_bytes: Callable[[], IO[bytes]] = field(compare=False)
    encoding: str
    documents: str | None = None
    """What a document is, where the source knows."""

    @property
    def suffix(self) -> str:
        """In lower case, and not a compression's."""
        return _suffix(self.name)

    def digest(self) -> str:
        with self.open_bytes() as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]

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

    def lines(self, limit: int = MAX_LINE) -> Iterator[str]:
        """With their ends as they are, and without the byte-order marks that joining files leaves."""
        with self.open(newline="") as text:
            for number, line in enumerate(iter(partial(text.readline, limit + 1), ""), 1):
                if len(line) > limit:
                    raise UsageError(f"{self.name}, line {number}: it has over {limit:,} characters.")
                if number == 1 and "\0" in line:
                    raise self.undecodable()
                yield line.removeprefix("\ufeff")

    def undecodable(self, sign: str = "") -> UsageError:
        return UsageError(
            f"{self.name} is not {self.encoding} text{sign}. If it is text, give its "
            "--encoding (such as utf-16, cp1252 or shift_jis). For pretraining, prepare takes it."
        )


def as_list(names: Sources) -> list[PathLike]:
    return (
        list(names) if isinstance(names, Iterable) and not isinstance(names, str | os.PathLike) else [names]
    )


def find_sources(
    names: Sources, encoding: str, *, exclude: Iterable[PathLike] = (), tables: bool = False
) -> list[Source]:
    """Every file that `names` stand for, once, in a fixed order, except those under `exclude`."""
    excluded = [_identity(as_path(each)) for each in exclude]
    sources = []
    for name in as_list(names):
        if name == "demo:":
            sources.append(Source(name, name, lambda: io.BytesIO(demo_text().encode()), "utf-8", "block"))
            continue
        require(
            not is_corpus(name), f"{name} is a prepared corpus. Give it alone, or give the text that made it."
        )
        files = _files(name, excluded)
        require(files, f"{name} holds no text files.")
        for path in files:
            require(
                tables or _suffix(path.name) not in _NOT_PLAIN_TEXT,
                f"{path} is not plain text or WikiExtractor output, which are what prepare reads.",
            )
            require(
                not is_local(path) or os.path.isfile(path),
                f"{path} is a pipe or a broken link. Sources are read more than once, so they must be files.",
            )
            sources.append(Source(_identity(path), os.fspath(path), partial(path.open, "rb"), encoding))
    require(sources, "no source was given. Name a file, a folder, a glob or demo:.")
    return list(dict.fromkeys(sources))


def _identity(path: Path) -> str:
    return os.path.realpath(path) if is_local(path) else os.fspath(path)


def _suffix(name: str) -> str:
    stem, last = os.path.splitext(name.lower())
    return os.path.splitext(stem)[1] if last in _DECOMPRESSORS else last


def _files(name: PathLike, excluded: list[str]) -> list[Path]:
    path = as_path(name)
    if path.exists():
        if not path.is_dir():
            return [path]
        matches = [path]
    elif is_local(path):
        matches = [Path(each) for each in glob.glob(os.fspath(path), recursive=True)]
    else:
        root = next(each for each in path.parents if not glob.has_magic(os.fspath(each)))
        matches = list(root.glob(os.fspath(path.relative_to(root))))
    require(
        matches, f"{name} does not exist." if not glob.has_magic(str(name)) else f"nothing matches {name}."
    )
    seen = set(excluded)
    inside = tuple(each + os.sep for each in excluded)
    found = (each for match in sorted(matches) for each in _walk(match, seen))
    files = [each for each in found if not _identity(each).startswith(inside)]
    stray = {each for each in files if each.suffix.lower() in _STRAY or each.name.lower() in _STRAY}
    if stray:
        log.info(
            "Skipped %d files in %s that are not documents, such as %s.", len(stray), name, min(stray).name
        )
    return [each for each in files if each not in stray]


def _walk(path: Path, seen: set[str]) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    elif _identity(path) not in seen:  # Links can form a cycle.
        seen.add(_identity(path))
        for child in sorted(path.iterdir()):
            if not child.name.startswith("."):
                yield from _walk(child, seen)
