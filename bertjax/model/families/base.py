"""What bertjax asks of a kind of encoder."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from bertjax.config.schema import ModelConfig
from bertjax.weights import Role

Json = dict[str, Any]
Tensors = dict[str, np.ndarray]


class Costs(NamedTuple):
    """Of an encoder of some shape."""

    layer_parameters: int
    other_parameters: int
    """Its tables, and whatever else stands outside the layers."""
    layer_vectors: int
    """For each token, the width of the vectors that a layer keeps for the backward pass."""
    attention_maps: int
    """In a layer: how many scores each pair of tokens has."""


class Family(ABC):
    token_table: ClassVar[str] = "encoder.embeddings.tokens"
    layer_class: ClassVar[type]
    """Built from (config, number, activation, dtype, kernel, rngs). Its modules take (context, positions,
    sequence_ids, noise) to their output at those positions."""
    usual_objective: ClassVar[str] = "mlm"
    word_activation: ClassVar[str | None] = None
    """In the masked-word head. None: the encoder's."""
    pooler_activation: ClassVar[str] = "tanh"
    has_biases: ClassVar[bool] = True
    """In the masked-word head's dense layer and norm."""
    tasks_share_transform: ClassVar[bool] = False
    """Whether a task's head starts with a copy of those two, in place of a pooler."""

    # In transformers:
    model_type: ClassVar[str]
    class_prefix: ClassVar[str]
    """As in BertForMaskedLM."""
    encoder_prefix: ClassVar[str]
    """Before the encoder's weights, in a model that has a head."""
    encoder_parts: ClassVar[tuple[str, ...]]
    """How the names of those weights start."""
    causal_class: ClassVar[str | None] = None
    """The end of the name of its class for predicting from left to right."""
    module_names: ClassVar[dict[str, str]]
    """Ours to theirs. # is a layer's number."""
    class_names: ClassVar[dict[str, dict[str, str]]] = {}
    """More of them, for the classes whose names end so."""
    config_names: ClassVar[dict[str, str]]
    """The fields of `ModelConfig` to the keys of config.json."""
    activation_key: ClassVar[str] = "hidden_act"
    config_defaults: ClassVar[Json] = {}
    """For keys that a config.json lacks, where they are not BERT's."""
    plain_config: ClassVar[dict[str, Any]]
    """Keys of config.json that would make it another network, unless they are empty or have these values."""
    tied_weights: ClassVar[dict[str, str]]
    """Their other names for weights, each to the usual one."""
    buffers: ClassVar[tuple[str, ...]]
    """What their files may hold that is no weight."""

    def after_reading(self, settings: Json, tensors: Tensors) -> None:  # noqa: B027
        """Changes a config.json and its weights, where they differ from ours in more than their names."""

    def before_writing(self, settings: Json, tensors: Tensors) -> None:  # noqa: B027
        """The reverse."""

    def reads_segments(self, config: ModelConfig) -> bool:
        """Should a pair's second text be marked as such?"""
        return False

    @abstractmethod
    def embeddings(self, config: ModelConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> Any:
        """A module from `Inputs` to [rows, length, width] in `hidden_type`. Its table is `tokens`."""

    def final_norm(self, config: ModelConfig) -> Any:
        """A module after the last layer, if it has one."""
        return None

    def repeats(self, config: ModelConfig) -> tuple[int, int]:
        """From which layer on, and after how many, its layers are built alike. Those can share a loop."""
        return 0, 1

    def reaches(self, config: ModelConfig) -> tuple[int | None, ...]:
        """How far to each side its kinds of layer see. None: the whole sequence."""
        return (None,)

    def role(self, name: str, weight: Any) -> Role:
        """Of each weight of a network, its heads included."""
        if weight.ndim != 2:
            return Role.VECTOR
        if "embeddings" in name and "projection" not in name:
            return Role.POSITION_TABLE if "embeddings.positions" in name else Role.TABLE
        # The masked-word head's dense layer is as wide as the others, and sees about as many tokens.
        is_head = "pooler" in name or ("heads." in name and "heads.mlm." not in name)
        return Role.HEAD if is_head else Role.HIDDEN_MATRIX

    @abstractmethod
    def costs(self, config: ModelConfig) -> Costs: ...

    @abstractmethod
    def layer_multiplications(self, config: ModelConfig, length: int, queries: int) -> int:
        """In an average layer's forward products, on one row of which it gives `queries` outputs."""

    @abstractmethod
    def pretraining_head_parameters(self, config: ModelConfig) -> int: ...
