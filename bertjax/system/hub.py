"""Models by folder, or by name from the Hugging Face Hub."""

import os
import re
from collections.abc import Sequence

from etils.epath import Path

from bertjax.errors import UsageError, require
from bertjax.system.files import PathLike, as_path

LONGEST_WAIT = 86_400
"""Seconds. Some sites set the Hub's timeout to years, which overflows in its HTTP library."""


def name_and_revision(model: PathLike) -> tuple[str, str | None]:
    name, _, revision = os.fspath(model).partition("@")
    return name, revision or None


def model_folder(model: PathLike, files: Sequence[str]) -> Path:
    """The folder of that name or, for a Hub name, one that holds whichever of `files` the model has.

    NAME@REVISION pins a branch, a tag or a commit.
    """
    path, (name, revision) = as_path(model), name_and_revision(model)
    if path.exists():
        require(path.is_dir(), f"{path} is a file. Give the model's folder.")
        return path
    # A slip in a local path such as runs/tinny is not sent to the Hub.
    hub_like = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) and not Path(name.split("/")[0]).exists()
    require(hub_like, f"{path} does not exist.")

    from huggingface_hub import constants, snapshot_download

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, LONGEST_WAIT)
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(files)))
    except Exception as error:  # Its errors, and those of its HTTP library, share no narrower base.
        reason = str(error).strip().splitlines()[0]
        raise UsageError(
            f"{model} is not a folder, and the Hugging Face Hub did not give it: {reason}"
        ) from None
