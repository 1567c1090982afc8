"""A model folder's arrays, from safetensors or Flax's file, and never from a pickle."""

import os
import shlex
import tempfile

import numpy as np
from etils.epath import Path
from flax import serialization, traverse_util
from safetensors import SafetensorError
from safetensors import numpy as safetensors

from bertjax.errors import UsageError, require
from bertjax.model.families.base import Family
from bertjax.storage.transformers.names import LEAVES, oriented
from bertjax.system.files import PathLike, as_path, is_local
from bertjax.system.hub import model_folder, name_and_revision

FLAX_FILE = "flax_model.msgpack"


def read_tensors(model: PathLike, folder: Path, family: Family) -> dict[str, np.ndarray]:
    """Arrays under PyTorch's present names and orientation, without the encoder's prefix."""
    files = sorted(folder.glob("model-*-of-*.safetensors")) or list(folder.glob("model.safetensors"))
    flax_file = folder / FLAX_FILE if files else model_folder(model, [FLAX_FILE]) / FLAX_FILE
    require(
        files or flax_file.exists() or not as_path(model).exists() or (folder / "pytorch_model.bin").exists(),
        f"{model} has no weights: its model.safetensors is missing.",
    )
    require(
        files or flax_file.exists(),
        f"{model} has no model.safetensors or {FLAX_FILE}. bertjax never opens pytorch_model.bin, because "
        "a pickle can run code. If you trust it, convert it and use the folder converted:\n  "
        + _conversion_command(model, folder),
    )
    try:
        if files:
            stored = {name: array for file in files for name, array in _read_safetensors(file).items()}
        else:
            stored = traverse_util.flatten_dict(
                serialization.msgpack_restore(flax_file.read_bytes()), sep="."
            )
    except (SafetensorError, ValueError, KeyError, AssertionError) as error:
        raise UsageError(f"the weights of {model} are damaged: {error}.") from None
    tensors = {}
    for name, array in stored.items():
        module, _, leaf = name.removeprefix(family.encoder_prefix).rpartition(".")
        tensors[f"{module}.{LEAVES.get(leaf, leaf)}"] = oriented(name, array)
    _tie(model, tensors, family)
    return tensors


def _read_safetensors(file: Path) -> dict[str, np.ndarray]:
    with tempfile.TemporaryDirectory() as scratch:
        if not is_local(file):
            file.copy(file := Path(scratch) / file.name)
        return safetensors.load_file(file)


def _conversion_command(model: PathLike, folder: Path) -> str:
    # Tensor by tensor: a model class would drop some of the file's heads, or make up others.
    script = (
        "import shutil, sys, torch, safetensors.torch as s, transformers.utils as u; "
        'w = torch.load(u.cached_file(sys.argv[1], "pytorch_model.bin", revision=sys.argv[3]), "cpu", '
        "weights_only=True); "
        'shutil.copytree(sys.argv[2], "converted"); '
        's.save_file({k: w[k].contiguous().clone() for k in w}, "converted/model.safetensors")'
    )
    name, revision = (os.fspath(model), None) if as_path(model).exists() else name_and_revision(model)
    return shlex.join(["python", "-c", script, name, os.fspath(folder), revision or "main"])


def _tie(model: PathLike, tensors: dict[str, np.ndarray], family: Family) -> None:
    """Files hold either name of a tied pair, or both."""
    for alias, name in family.tied_weights.items():
        if alias in tensors:
            array = tensors.pop(alias)
            if name.endswith("bias"):  # The decoder's is the one that transformers applies.
                tensors[name] = array
            require(
                np.array_equal(tensors.setdefault(name, array), array),
                f"{model} has output embeddings of its own, and bertjax's are tied to its input embeddings.",
            )


def refuse_tensorflow(path: Path) -> None:
    """Google's checkpoints are named by their folder, by a file, or by what their files' names share."""
    if path.is_dir():
        checkpoint = any(path.glob("*ckpt*.index")) or (path / "tf_model.h5").exists()
        found = checkpoint and not any(path.glob("model*.safetensors")) and not (path / FLAX_FILE).exists()
    else:
        found = ".ckpt" in path.name and any(path.parent.glob("*ckpt*.index"))
    require(
        not found,
        f"{path} is a TensorFlow checkpoint, which bertjax does not read. Google's models are on the Hugging "
        "Face Hub, as google-bert/bert-base-uncased is. Convert one of your own with transformers 4.",
    )
