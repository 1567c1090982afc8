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
    "rerank": ("ForSequenceClassification", "sequence"),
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


class Names:
    """Those of one of a family's classes, such as ForMaskedLM, without the encoder's prefix."""

    def __init__(self, family: Family, its_class: str) -> None:
        self._modules = family.module_names | family.class_names.get(its_class, {})

    def of(self, ours: str) -> str | None:
        """None for a weight that the class has no place for."""
        module, leaf = (ours, "weight") if ours in self._modules else ours.rsplit(".", 1)
        theirs = self._modules.get(re.sub(r"\d+", "#", module))
        layer = "".join(re.findall(r"\d+", module))
        return theirs and f"{theirs.replace('#', layer)}.{LEAVES.get(leaf, leaf)}"

    def within(self, module: str) -> tuple[str, ...]:
        """How their names start for the weights of one of our modules."""
        return tuple(f"{theirs}." for ours, theirs in self._modules.items() if ours.startswith(module))


def head_name(family: Family, kind: str, leaf: str) -> str:
    """Their name for the weight or the bias of a task's head."""
    its_class, head = TASK_CLASSES[kind]
    return str(Names(family, its_class).of(f"heads.{head}.dense.{leaf}"))


def oriented(name: str, array: Any) -> np.ndarray:
    """PyTorch stores a dense layer's matrix as [outputs, inputs], and Flax as [inputs, outputs]."""
    return np.ascontiguousarray(np.asarray(array).T if name.endswith(".kernel") else array, np.float32)


def head_mark(family: Family, kind: str, tensors: dict[str, np.ndarray]) -> int:
    """A checksum, which shows whether another library has trained the head since."""
    return zlib.crc32(tensors[head_name(family, kind, "bias")].tobytes())
