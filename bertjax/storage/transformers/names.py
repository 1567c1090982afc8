"""What transformers calls things, for both directions. A family adds the names of its own weights."""

import re
import zlib
from typing import Any

import numpy as np

from bertjax.model.families.base import Family

TASK_CLASSES = {  # our kind of task: the end of their class's name, and our head
    "classify": ("ForSequenceClassification", "sequence"),
    "regress": ("ForSequenceClassification", "sequence"),
    "multilabel": ("ForSequenceClassification", "sequence"),
    "choice": ("ForMultipleChoice", "sequence"),
    "squad": ("ForQuestionAnswering", "span"),
    "ner": ("ForTokenClassification", "tag"),
}
OWN_KEY = "bertjax_task"
"""In config.json: what bertjax knows of a task that transformers has no place for."""
PROBLEM_TYPES = {"regress": "regression", "multilabel": "multi_label_classification"}
ACTIVATIONS = {  # ours: the name to write, then others for the same function
    "gelu": ("gelu", "gelu_python"),
    "gelu_tanh": ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"),
    "relu": ("relu",),
    "relu2": ("relu2",),
    "leaky_relu": ("leaky_relu",),
    "tanh": ("tanh",),
    "sigmoid": ("sigmoid",),
    "silu": ("silu", "swish"),
}
# As TensorFlow's and Flax's checkpoints spell the last part of a name.
LEAVES = {"gamma": "weight", "beta": "bias", "scale": "weight", "embedding": "weight", "kernel": "weight"}


def their_name(family: Family, ours: str) -> str:
    """Without the prefix of the encoder's weights."""
    module, leaf = (ours, "weight") if ours in family.module_names else ours.rsplit(".", 1)
    layer = "".join(re.findall(r"\d+", module))
    theirs = family.module_names[re.sub(r"\d+", "#", module)].replace("#", layer)
    return f"{theirs}.{LEAVES.get(leaf, leaf)}"


def head_name(family: Family, kind: str, leaf: str) -> str:
    """Their name for the weight or the bias of a task's head."""
    return their_name(family, f"heads.{TASK_CLASSES[kind][1]}.dense.{leaf}")


def oriented(name: str, array: Any) -> np.ndarray:
    """PyTorch stores a dense layer's matrix as [outputs, inputs], and Flax as [inputs, outputs]."""
    return np.ascontiguousarray(np.asarray(array).T if name.endswith(".kernel") else array, np.float32)


def head_mark(family: Family, kind: str, tensors: dict[str, np.ndarray]) -> int:
    """A checksum, which shows whether another library has trained the head since."""
    return zlib.crc32(tensors[head_name(family, kind, "bias")].tobytes())
