"""From the names that a user gives to sources."""

import glob
import io
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import IO, Any

from etils.epath import Path

from bertjax.data.corpus.prepared import is_corpus
from bertjax.data.sources import tfds
from bertjax.data.sources.demo import demo_text
from bertjax.data.sources.opening import Source, suffix_of
from bertjax.errors import UsageError, require
from bertjax.messages import log
from bertjax.system.files import WORK, PathLike, as_path, is_local

Sources = PathLike | Iterable[Any]
"""A name, a list of names, or texts or records in Python."""
Unwanted = Callable[[Path], bool]

# Read as plain text, these would give a corpus of markup or noise.
_UNREAD = re.compile(r"\.(html?|xml|rtf|pdf|docx?|odt|epub|xlsx?|ods|[rt]ar|tgz|zip|7z|pkl|pickle|npy|arrow)")
_STRAY = re.compile(
    r".*\.(a?png|jpe?g|gif|svg|webp|bmp|tiff?|ico|heic|avif|mp[34]|m4a|wav|flac|ogg|mov|avi|mkv|webm)"
    r"|.*\.([ot]tf|woff2?|pyc|lock|bak)"
    r"|\..*|~\$.*|.*~|_success|thumbs\.db|desktop\.ini|vocab\.txt|dataset_infos?\.json",
    re.IGNORECASE,
)
_LIKE_A_NAME = re.compile(
    r"[!-~]+|.*[/\\]|[~.]*/.*|.*\.(txt|md|jsonl?|[ct]sv|parquet|gz|bz2|xz|zst)", re.IGNORECASE
)


@dataclass
class Found:
    sources: list[Source] = field(default_factory=list)
    corpora: list[Path] = field(default_factory=list)
    skipped: int = 0
    """Stray files."""


def _never(path: Path) -> bool:
    return False


def is_unread(path: Path) -> bool:
    return bool(_UNREAD.fullmatch(suffix_of(path.name)))


def is_name(given: object) -> bool:
    return isinstance(given, str | os.PathLike)


def as_list(given: Sources) -> list[Any]:
    """Each item is a name, or an iterable of texts or records."""
    if not isinstance(given, Iterable) or is_name(given) or isinstance(given, Mapping | bytes):
        return [given]
    # Data frames and datasets know their columns.
    if any(hasattr(given, attribute) for attribute in ("features", "columns", "to_pylist")):
        return [given]
    rest = iter(given)
    top = list(islice(rest, 100))
    if any(map(_is_surely_a_source, top)) or all(map(_may_be_a_name, top)):
        return [*top, *rest]
    return [chain(top, rest)]


def _is_surely_a_source(item: object) -> bool:
    if isinstance(item, str):
        return os.path.isfile(item) or (os.path.isdir(item) and bool(item.strip("./")))
    return isinstance(item, os.PathLike | Iterator) or hasattr(item, "features")


def _may_be_a_name(item: object) -> bool:
    """So that a slip in a name is reported, and not taken for a text."""
    if not isinstance(item, str) or len(item) > 4096:
        return False
    return bool(_LIKE_A_NAME.fullmatch(item)) or os.path.exists(item)


def find_sources(
    names: Iterable[PathLike], encoding: str, *, exclude: Iterable[PathLike] = (), unwanted: Unwanted = _never
) -> Found:
    """Every file that `names` stand for, once, in a fixed order.

    Folders and globs give none that is under `exclude` or is `unwanted`.
    """
    excluded, found = [_identity(as_path(pattern)) for pattern in exclude], Found()
    for name in (os.fspath(name) for name in names):
        if name == "demo:":
            found.sources.append(Source(name, name, _open_demo, len(demo_text()), documents="block"))
        elif name.startswith(tfds.PREFIX):
            found.sources += tfds.sources(name)
        else:
            _add_files(found, name, encoding, excluded, unwanted)
    return Found(list(dict.fromkeys(found.sources)), list(dict.fromkeys(found.corpora)), found.skipped)


def file_source(path: Path, encoding: str = "utf-8") -> Source:
    require(
        not is_unread(path),
        f"{path} is not a kind of file that bertjax reads. Save it as CSV, JSON Lines, Parquet or text.",
    )
    require(
        not is_local(path) or os.path.isfile(path),
        f"{path} is a pipe or a broken link. Sources are read more than once, so they must be files.",
    )
    return Source(_identity(path), os.fspath(path), partial(path.open, "rb"), path.stat().length, encoding)


def _open_demo() -> IO[bytes]:
    return io.BytesIO(demo_text().encode())


def _identity(path: Path) -> str:
    return os.path.realpath(path) if is_local(path) else os.fspath(path)


def _add_files(found: Found, name: str, encoding: str, excluded: list[str], unwanted: Unwanted) -> None:
    path = as_path(name)
    if path.exists() and not path.is_dir():
        found.sources.append(file_source(path, encoding))
        return
    require(
        not (
            any((path / name).exists() for name in ("vocab.txt", "tokenizer.json"))
            and any((path / name).exists() for name in ("run.json", "model.safetensors"))
        ),
        f"{name} is a model, not text. To go on pretraining it, give it as --init.",
    )
    seen, inside = set(excluded), tuple(folder + os.sep for folder in excluded)
    everything = [
        entry
        for match in _matches(path, name)
        for entry in _walk(match, seen)
        if not _identity(entry[0]).startswith(inside)
    ]
    corpora = [file for file, prepared in everything if prepared]
    files = [file for file, prepared in everything if not prepared and not _is_stray(file)]
    require(files or corpora, f"{name} holds no text files.")
    if left_out := dict.fromkeys(filter(unwanted, files)):
        files = [file for file in files if file not in left_out]
        kinds = Counter(suffix_of(file.name) for file in left_out)
        shown = ", ".join(f"{count} {kind or 'other'}" for kind, count in kinds.most_common())
        require(files or corpora, f"{name} holds no text files, only {shown}. Save those as text.")
        log.warning(
            "these files in %s are excluded, or of kinds that bertjax does not read: %s.", name, shown
        )
    if files and corpora:
        raise UsageError(
            f"{name} holds both text ({files[0]}) and a prepared corpus ({corpora[0]}). Name only one kind."
        )
    if stray := {file for file, _ in everything}.difference(files, corpora, left_out):
        shown = ", ".join(sorted({file.name for file in stray})[:3])
        log.info("Skipped %d files in %s that are not documents, such as %s.", len(stray), name, shown)
    found.sources += [file_source(file, encoding) for file in files]
    found.corpora += corpora
    found.skipped += len(stray) + len(left_out)


def _is_stray(path: Path) -> bool:
    return bool(_STRAY.fullmatch(path.name)) or (os.path.isfile(path) and not os.path.getsize(path))


def _matches(path: Path, name: str) -> list[Path]:
    if path.exists():
        return [path]
    if is_local(path):
        matches = [Path(match) for match in glob.glob(os.fspath(path), recursive=True)]
    else:
        root = next(parent for parent in path.parents if not glob.has_magic(os.fspath(parent)))
        matches = list(root.glob(os.fspath(path.relative_to(root))))
    require(matches, f"nothing matches {name}." if glob.has_magic(name) else f"{name} does not exist.")
    return sorted(matches)


def _walk(path: Path, seen: set[str]) -> Iterator[tuple[Path, bool]]:
    """Files and corpora, and which of the two each is."""
    if not path.is_dir():
        yield path, False
    elif _identity(path) not in seen:  # Links can form a cycle.
        seen.add(_identity(path))
        if is_corpus(path) or (path / WORK).exists():
            yield path, True
            return
        for child in sorted(path.iterdir(), key=lambda child: child.name):
            if not (child.name.startswith((".", "__MACOSX")) and child.is_dir()):
                yield from _walk(child, seen)
