"""What bertjax asks of a kind of encoder."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

from flax import nnx
from jax.typing import DTypeLike

from bertjax.config.schema import ModelConfig
from bertjax.model.activations import Activation
from bertjax.model.ops.kernels import Kernel
from bertjax.weights import Role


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

    # In transformers:
    model_type: ClassVar[str]
    class_prefix: ClassVar[str]
    """As in BertForMaskedLM."""
    encoder_prefix: ClassVar[str]
    """Before the encoder's weights, in a model that has a head."""
    module_names: ClassVar[dict[str, str]]
    """Ours to theirs. # is a layer's number."""
    config_names: ClassVar[dict[str, str]]
    """The fields of `ModelConfig` to the keys of config.json."""
    plain_config: ClassVar[dict[str, Any]]
    """Keys of config.json that would make it another network, unless they are empty or have these values."""
    tied_weights: ClassVar[dict[str, str]]
    """Their other names for weights, each to the usual one."""
    buffers: ClassVar[tuple[str, ...]]
    """What their files may hold that is no weight."""

    @abstractmethod
    def embeddings(self, config: ModelConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> Any:
        """A module from `Inputs` to [rows, length, width] in `hidden_type`. Its table is `tokens`."""

    @abstractmethod
    def layer(
        self,
        config: ModelConfig,
        activation: Activation,
        dtype: DTypeLike,
        kernel: Kernel | None,
        rngs: nnx.Rngs,
    ) -> Any:
        """A module from (context, positions, sequence_ids, noise) to its output at those positions."""

    @abstractmethod
    def role(self, name: str, weight: Any) -> Role:
        """Of each weight of a network, its heads included."""

    @abstractmethod
    def costs(self, config: ModelConfig) -> Costs: ...

    @abstractmethod
    def layer_multiplications(self, config: ModelConfig, length: int, queries: int) -> int:
        """In a layer's forward products, on one row of which it gives `queries` outputs."""

    @abstractmethod
    def pretraining_head_parameters(self, config: ModelConfig) -> int: ...
