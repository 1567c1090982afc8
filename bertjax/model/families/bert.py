"""BERT (Devlin et al. 2019): learnt positions, and a norm after each block."""

from typing import ClassVar

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from bertjax.batch import Inputs
from bertjax.config.schema import ModelConfig
from bertjax.model.activations import Activation
from bertjax.model.attention import Attention
from bertjax.model.dropout import Noise, dropout, site
from bertjax.model.families.base import Costs, Family
from bertjax.model.layers import Dense, LayerNorm, all_positions, gather, initial_matrix
from bertjax.model.ops.kernels import Kernel
from bertjax.model.ops.matmul import hidden_type, lookup


class Embeddings(nnx.Module):
    def __init__(self, config: ModelConfig, has_types: bool, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        width = config.table_width
        self.tokens = initial_matrix(config.vocab_size, width, rngs)
        self.positions = initial_matrix(config.max_positions, width, rngs)
        self.types = initial_matrix(config.type_vocab_size, width, rngs) if has_types else None
        self.norm = LayerNorm(width, config.norm_epsilon)
        self.projection = Dense(width, config.width, dtype, rngs) if width != config.width else None
        self.dtype = dtype

    def __call__(self, inputs: Inputs) -> Float[Array, "rows length width"]:
        summed = jnp.take(self.tokens[...], inputs.token_ids, axis=0)
        summed += lookup(self.positions[...], jnp.asarray(inputs.positions), self.dtype)
        if self.types is not None:
            summed += lookup(self.types[...], jnp.asarray(inputs.type_ids), self.dtype)
        x = self.norm(summed.astype(hidden_type(self.dtype)))
        return self.projection(x) if self.projection else x


class Layer(nnx.Module):
    def __init__(
        self,
        config: ModelConfig,
        number: int,
        activation: Activation,
        dtype: DTypeLike,
        kernel: Kernel | None,
        rngs: nnx.Rngs,
    ) -> None:
        self.attention = Attention(config, dtype, kernel, rngs)
        self.attention_norm = LayerNorm(config.width, config.norm_epsilon)
        self.up = Dense(config.width, config.ffn_width, dtype, rngs)
        self.down = Dense(config.ffn_width, config.width, dtype, rngs)
        self.output_norm = LayerNorm(config.width, config.norm_epsilon)
        self.activation, self.units = activation, config.ffn_width
        self.rate = config.dropout

    def __call__(
        self,
        context: Float[Array, "rows length width"],
        positions: Int[Array, "rows queries"] | None,
        sequence_ids: Int[Array, "rows length"],
        noise: Noise | None,
    ) -> Float[Array, "rows queries width"]:
        """The output at `positions`, or everywhere."""
        x = context if positions is None else gather(context, positions)
        attended = self.attention(x, context, positions, sequence_ids, site(noise, 0))
        positions = all_positions(sequence_ids) if positions is None else positions
        x = self.attention_norm(x + dropout(attended, self.rate, site(noise, 1), positions))
        transformed = self.down(self.activation(self.up(x)).astype(x.dtype))
        return self.output_norm(x + dropout(transformed, self.rate, site(noise, 2), positions))


ENCODER_NAMES = {
    "encoder.embeddings.tokens": "embeddings.word_embeddings",
    "encoder.embeddings.positions": "embeddings.position_embeddings",
    "encoder.embeddings.types": "embeddings.token_type_embeddings",
    "encoder.embeddings.norm": "embeddings.LayerNorm",
    "encoder.layers.#.attention.query": "encoder.layer.#.attention.self.query",
    "encoder.layers.#.attention.key": "encoder.layer.#.attention.self.key",
    "encoder.layers.#.attention.value": "encoder.layer.#.attention.self.value",
    "encoder.layers.#.attention.out": "encoder.layer.#.attention.output.dense",
    "encoder.layers.#.attention_norm": "encoder.layer.#.attention.output.LayerNorm",
    "encoder.layers.#.up": "encoder.layer.#.intermediate.dense",
    "encoder.layers.#.down": "encoder.layer.#.output.dense",
    "encoder.layers.#.output_norm": "encoder.layer.#.output.LayerNorm",
}
TASK_NAMES = {
    "heads.sequence.dense": "classifier",
    "heads.span.dense": "qa_outputs",
    "heads.tag.dense": "classifier",
}


class BertFamily(Family):
    model_type, class_prefix, encoder_prefix = "bert", "Bert", "bert."
    layer_class, usual_objective = Layer, "mlm+nsp"
    causal_class: ClassVar[str | None] = "LMHeadModel"
    has_types: ClassVar[bool] = True
    encoder_parts: ClassVar[tuple[str, ...]] = "embeddings.", "encoder.", "pooler."
    module_names: ClassVar = (
        ENCODER_NAMES
        | TASK_NAMES
        | {
            "encoder.pooler": "pooler.dense",
            "heads.mlm": "cls.predictions",
            "heads.mlm.dense": "cls.predictions.transform.dense",
            "heads.mlm.norm": "cls.predictions.transform.LayerNorm",
            "heads.nsp.dense": "cls.seq_relationship",
        }
    )

    config_names: ClassVar = {
        "vocab_size": "vocab_size",
        "layers": "num_hidden_layers",
        "width": "hidden_size",
        "heads": "num_attention_heads",
        "ffn_width": "intermediate_size",
        "max_positions": "max_position_embeddings",
        "type_vocab_size": "type_vocab_size",
        "dropout": "hidden_dropout_prob",
        "attention_dropout": "attention_probs_dropout_prob",
        "head_dropout": "classifier_dropout",
        "norm_epsilon": "layer_norm_eps",
        "causal": "is_decoder",
    }

    plain_config: ClassVar = {"position_embedding_type": "absolute", "add_cross_attention": False}
    tied_weights: ClassVar = {
        "cls.predictions.decoder.weight": "embeddings.word_embeddings.weight",
        "cls.predictions.decoder.bias": "cls.predictions.bias",
    }
    buffers = "embeddings.position_ids", "embeddings.token_type_ids"

    def reads_segments(self, config: ModelConfig) -> bool:
        return self.has_types

    def embeddings(self, config: ModelConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> Embeddings:
        return Embeddings(config, self.has_types, dtype, rngs)

    def costs(self, config: ModelConfig) -> Costs:
        width, units = config.width, config.ffn_width
        attention, feed_forward, norms = 4 * width * (width + 1), 2 * width * units + units + width, 4 * width
        rows = config.vocab_size + config.max_positions + (config.type_vocab_size if self.has_types else 0)
        projection = (config.table_width + 1) * width if config.table_width != width else 0
        embeddings = (rows + 2) * config.table_width + projection
        pooler = width * (width + 1) if config.pooler else 0
        return Costs(attention + feed_forward + norms, embeddings + pooler, width + units, config.heads)

    def layer_multiplications(self, config: ModelConfig, length: int, queries: int) -> int:
        keys_and_values = 2 * length * config.width**2
        return keys_and_values + 2 * queries * config.width * (config.width + config.ffn_width + length)

    def pretraining_head_parameters(self, config: ModelConfig) -> int:
        masked_words = config.table_width * (config.width + 3) + config.vocab_size
        return masked_words + (2 * (config.width + 1) if config.pooler else 0)
