"""Paths, local or gs://, and ways to write that neither overwrite nor leave half a result."""

import json
import os
import re
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any

from etils.epath import Path

from bertjax.errors import UsageError, require

PathLike = str | os.PathLike[str]
_PARTIAL = ".partial-"


def as_path(path: PathLike) -> Path:
    require(isinstance(path, str | os.PathLike) and os.fspath(path), f"expected a path, not {path!r}.")
    return Path(os.path.expanduser(path))


def is_local(path: Path) -> bool:
    return "://" not in os.fspath(path)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from None
    require(isinstance(content, dict), f"{path} should hold a JSON object.")
    return content


def read_manifest(path: Path, version: int) -> dict[str, Any]:
    """The JSON file that describes a stored corpus or run."""
    content = read_json(path)
    found = content.get("format_version")
    require(isinstance(found, int), f"{path} was not written by bertjax: it has no format_version.")
    require(found == version, f"{path} has format {found}, but this bertjax reads {version}. Upgrade it.")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _taken(path: Path) -> str:
    return f"{path} already exists, and bertjax overwrites nothing. Choose another --out."


def _draft_in(folder: Path) -> Path:
    return folder / f"{_PARTIAL}{uuid.uuid4().hex[:8]}"


def require_unused(folder: Path, allowed: Sequence[str] = ()) -> None:
    if folder.exists():
        require(
            folder.is_dir()
            and all(each.name.startswith(_PARTIAL) or each.name in allowed for each in folder.iterdir()),
            _taken(folder),
        )


@contextmanager
def new_folder(folder: Path, manifest: str, allowed: Sequence[str] = ()) -> Iterator[Path]:
    """A place to write files. They move to `folder` when all are done, `manifest` last."""
    require_unused(folder, allowed)
    existed = folder.exists()
    # Inside the folder, not beside it: the folder may be a mount point or the only writable place.
    staging = _draft_in(folder)
    staging.mkdir(parents=True)
    try:
        yield staging
        require_unused(folder, allowed)
        for each in sorted(staging.iterdir(), key=lambda each: each.name == manifest):
            each.rename(folder / each.name)
    finally:
        staging.rmtree(missing_ok=True)
        if not existed and is_local(folder) and not any(folder.iterdir()):
            folder.rmdir()


@contextmanager
def new_file(path: Path) -> Iterator[IO[bytes]]:
    """A file that gets its name only once it is whole."""
    require(not path.exists(), _taken(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft_in(path.parent)
    try:
        with draft.open("wb") as file:
            yield file
        require(not path.exists(), _taken(path))
        draft.rename(path)
    finally:
        draft.unlink(missing_ok=True)


def cache_folder() -> Path:
    default = as_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "bertjax"
    return as_path(os.environ.get("BERTJAX_CACHE") or default)


def model_folder(model: PathLike, files: Sequence[str]) -> Path:
    """The folder of that name or, for a Hub name, one that holds whichever of `files` the model has."""
    path, name = as_path(model), os.fspath(model)
    if path.exists():
        require(path.is_dir(), f"{path} is a file. Give the model's folder.")
        return path
    # A slip in a local path such as runs/tinny is not sent to the Hub.
    hub_like = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) and not Path(name.split("/")[0]).exists()
    require(hub_like, f"{path} does not exist.")

    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=list(files)))
    except Exception as error:  # Its errors, and those of its HTTP library, share no narrower base.
        reason = str(error).strip().splitlines()[0]
        raise UsageError(
            f"{name} is not a folder, and the Hugging Face Hub did not give it: {reason}"
        ) from None
