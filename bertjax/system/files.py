"""Paths, local or gs://, and ways to write that neither overwrite nor leave half a result."""

import errno
import hashlib
import json
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from typing import IO, Any

from etils.epath import Path
from filelock import FileLock, Timeout

from bertjax.errors import UsageError, require
from bertjax.messages import log

PathLike = str | os.PathLike[str]
_PARTIAL = ".partial-"
_MOVING = f"{_PARTIAL}moving"
WORK = f"{_PARTIAL}work"
_WORTH_KEEPING = 1_000_000


def as_path(path: PathLike) -> Path:
    require(isinstance(path, str | os.PathLike) and os.fspath(path), f"expected a path, not {path!r}.")
    if os.fspath(path).startswith("gs://"):
        _set_up_buckets()
    return Path(os.path.expanduser(path))


@cache
def _set_up_buckets() -> None:
    require(find_spec("gcsfs"), "gs:// needs gcsfs. In bertjax's folder, run: pip install '.[gcs]'")
    from fsspec.config import conf

    # Other hosts and orbax's own client write there too, so a remembered listing would be out of date.
    conf.setdefault("gs", {})["use_listings_cache"] = False


def is_local(path: Path) -> bool:
    return "://" not in os.fspath(path)


def read_json(path: Path, kind: type = dict) -> Any:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from None
    require(isinstance(content, kind), f"{path} should hold a JSON {'object' if kind is dict else 'list'}.")
    return content


def read_settings(path: Path) -> dict[str, Any]:
    """A JSON object that need not be there."""
    return read_json(path) if path.exists() else {}


class Manifest(dict[str, Any]):
    path: Path

    def __missing__(self, name: str) -> Any:
        raise UsageError(f"{self.path} is damaged: it has no {name}.")


def read_manifest(path: Path, version: int) -> Manifest:
    """The JSON file that describes a stored corpus or run, in that format or an earlier one."""
    content = Manifest(read_json(path))
    content.path = path
    found: Any = content.get("format_version")
    require(isinstance(found, int), f"{path} was not written by bertjax: it has no format_version.")
    require(found <= version, f"{path} has format {found}, but this bertjax reads {version}. Upgrade it.")
    return content


def write_json(path: Path, content: object) -> None:
    replace_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def _taken(path: Path) -> str:
    return f"{path} already exists, and bertjax overwrites nothing. Choose another --out."


@contextmanager
def tidy_on_sigterm() -> Iterator[None]:
    """By default that signal ends Python at once. Within this block it exits through every `finally`."""
    main = threading.current_thread() is threading.main_thread()
    if not main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return

    def leave(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_IGN)  # Schedulers repeat it.
        raise SystemExit(128 + number)

    signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextmanager
def _drafts_for(folder: Path) -> Iterator[Path]:
    """A local place for unfinished files, since a bucket can neither append nor memory-map."""
    with tidy_on_sigterm():
        try:
            if is_local(folder):
                folder.mkdir(parents=True, exist_ok=True)
            # Inside the folder, not beside it: the folder may be a mount point or the only writable place.
            place = tempfile.TemporaryDirectory(prefix=_PARTIAL, dir=folder if is_local(folder) else None)
        except OSError as error:
            raise UsageError(f"nothing can be written in {folder}: {error.strerror}.") from error
        with place as drafts:
            yield Path(drafts)


def _publish(draft: Path, path: Path) -> None:
    if is_local(path):
        if draft.is_dir():  # A killed command may have left it.
            path.rmtree(missing_ok=True)
        draft.replace(path)
    elif draft.is_dir():
        for child in draft.iterdir():
            _publish(child, path / child.name)
    else:
        draft.copy(path, overwrite=True)


def replace_text(path: Path, text: str) -> None:
    """For bertjax's own files. A reader finds the old one or the new, never a part."""
    with _drafts_for(path.parent) as drafts:
        (drafts / path.name).write_bytes(text.encode(errors="backslashreplace"))
        _publish(drafts / path.name, path)


def _half_moved(folder: Path) -> list[str]:
    """The files that a killed `new_folder` was moving into place, unless it had moved the last."""
    names = (folder / _MOVING).read_text().splitlines() if (folder / _MOVING).exists() else []
    return [] if names and (folder / names[-1]).exists() else names


def require_unused(folder: Path, allowed: Sequence[str] = ()) -> None:
    if folder.exists():
        require(folder.is_dir(), _taken(folder))
        # A bucket may list the folder itself, with no name.
        others = {path.name for path in folder.iterdir() if path != folder} - {*allowed, *_half_moved(folder)}
        require(all(other.startswith(_PARTIAL) for other in others), _taken(folder))


@contextmanager
def new_folder(folder: Path, manifest: str, allowed: Sequence[str] = ()) -> Iterator[Path]:
    """A local place to write files. They move to `folder` when all are done, `manifest` last."""
    require_unused(folder, allowed)
    with unless_left_empty(folder), _drafts_for(folder) as drafts:
        yield drafts
        require_unused(folder, allowed)
        names = sorted((path.name for path in drafts.iterdir()), key=manifest.__eq__)
        (drafts / _MOVING).write_text("\n".join(names))
        for name in _MOVING, *names:
            _publish(drafts / name, folder / name)
        (folder / _MOVING).unlink()


@contextmanager
def unless_left_empty(folder: Path) -> Iterator[None]:
    """If the block makes the folder and leaves nothing in it, it is removed."""
    existed = folder.exists()
    try:
        yield
    finally:
        if not existed and is_local(folder):
            with suppress(OSError):
                os.rmdir(folder)


@contextmanager
def locked(file: Path, busy: str) -> Iterator[None]:
    """The system's own lock, which ends with its process."""
    lock = FileLock(file, timeout=0, fallback_to_soft=False)
    try:
        lock.acquire()
    except Timeout:
        raise UsageError(f"{busy} Stop it, or use another --out.") from None
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK):  # As on some clusters' shared disks.
            raise
        log.warning("%s cannot be locked, so start no second command in it.", file.parent)
    try:
        yield
    finally:
        lock.release()


@contextmanager
def work_folder(folder: Path, finished: bool) -> Iterator[Path]:
    """A local place for the work towards `folder`. If the block fails, the next command finds it there."""
    if finished:  # It may be read-only.
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch)
        return
    require_unused(folder)
    mark = hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]
    home = folder if is_local(folder) else cache_folder() / "work" / mark
    with (
        tidy_on_sigterm(),
        unless_left_empty(home),
        locked((work := home / WORK) / ".lock", f"another command writes {folder}."),
    ):
        for drafts in home.glob(f"{_PARTIAL}*"):  # Of a command that was killed.
            if drafts != work and drafts.is_dir():
                drafts.rmtree()
        try:
            yield work
        except (UsageError, OSError, SystemExit):
            if sum(path.stat().length for path in work.iterdir()) < _WORTH_KEEPING:
                shutil.rmtree(work, ignore_errors=True)
            raise
        shutil.rmtree(work, ignore_errors=True)


@contextmanager
def new_file(path: Path) -> Iterator[IO[bytes]]:
    """A file that gets its name only once it is whole."""
    require(not path.exists(), _taken(path))
    with _drafts_for(path.parent) as drafts:
        with (drafts / path.name).open("wb") as file:
            yield file
        require(not path.exists(), _taken(path))
        _publish(drafts / path.name, path)


def cache_folder() -> Path:
    default = as_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "bertjax"
    return as_path(os.environ.get("BERTJAX_CACHE") or default)
