"""ModernBERT (Warner et al. 2024): rotary positions, a norm before each block, a gate, and no biases.

Every few layers one sees the whole sequence. The others see only a window around each token.
"""

import re
from functools import lru_cache
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from bertjax.batch import Inputs
from bertjax.config.schema import ModelConfig
from bertjax.errors import require
from bertjax.model.activations import Activation
from bertjax.model.attention import Attention
from bertjax.model.dropout import Noise, dropout, site
from bertjax.model.families.base import Costs, Family, Json, Tensors
from bertjax.model.layers import Dense, LayerNorm, all_positions, gather, initial_matrix
from bertjax.model.local_attention import keys_per_query
from bertjax.model.ops.kernels import Heads, Kernel
from bertjax.model.ops.matmul import hidden_type

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"
_JOINED = {"attn.Wqkv": ("attn.query", "attn.key", "attn.value"), "mlp.Wi": ("mlp.up", "mlp.gate")}
"""Matrices that transformers keeps as one."""


def _is_global(config: ModelConfig, number: int) -> bool:
    return number % config.global_every == 0


def frequencies(base: float, depth: int) -> Float[np.ndarray, " half_depth"]:
    return base ** -(np.arange(0, depth, 2) / depth)


@lru_cache(8)
def _waves(base: float, length: int, depth: int) -> tuple[np.ndarray, np.ndarray]:
    """Cosines and sines of [length, 1, depth / 2]. Kept, so that a program holds them once for all layers."""
    angles = np.arange(length)[:, None, None] * frequencies(base, depth)
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)


class Embeddings(nnx.Module):
    def __init__(self, config: ModelConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.tokens = initial_matrix(config.vocab_size, config.width, rngs)
        self.norm = LayerNorm(config.width, config.norm_epsilon, bias=False)
        self.dtype = dtype

    def __call__(self, inputs: Inputs) -> Float[Array, "rows length width"]:
        return self.norm(jnp.take(self.tokens[...], inputs.token_ids, axis=0).astype(hidden_type(self.dtype)))


class RotaryAttention(Attention):
    """Queries and keys are turned by angles that grow with their positions (Su et al. 2021)."""

    def __init__(
        self, config: ModelConfig, is_global: bool, dtype: DTypeLike, kernel: Kernel | None, rngs: nnx.Rngs
    ) -> None:
        super().__init__(
            config, dtype, kernel, rngs, bias=False, reach=None if is_global else config.window // 2
        )
        self.base = config.rotary_bases[0 if is_global else 1]

    def placed(self, x: Heads, positions: Int[Array, "rows queries"] | None, length: int) -> Heads:
        # A score depends only on the distance, so a place in the row serves as well as one in the sequence.
        waves = _waves(self.base, length, x.shape[-1])
        cos, sin = waves if positions is None else (jnp.take(wave, positions, axis=0) for wave in waves)
        first, second = jnp.split(x, 2, -1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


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
        # The first layer's input has just been through the embeddings' norm.
        self.attention_norm = LayerNorm(config.width, config.norm_epsilon, bias=False) if number else None
        self.attention = RotaryAttention(config, _is_global(config, number), dtype, kernel, rngs)
        self.up_norm = LayerNorm(config.width, config.norm_epsilon, bias=False)
        self.up = Dense(config.width, config.ffn_width, dtype, rngs, bias=False)
        self.gate = Dense(config.width, config.ffn_width, dtype, rngs, bias=False)
        self.down = Dense(config.ffn_width, config.width, dtype, rngs, bias=False)
        self.activation, self.units = activation, config.ffn_width
        self.rate = config.dropout

    def __call__(
        self,
        x: Float[Array, "rows length width"],
        positions: Int[Array, "rows queries"] | None,
        sequence_ids: Int[Array, "rows length"],
        noise: Noise | None,
    ) -> Float[Array, "rows queries width"]:
        """The output at `positions`, or everywhere."""
        queries = context = self.attention_norm(x) if self.attention_norm else x
        if positions is not None:
            x, queries = gather(x, positions), gather(context, positions)
        attended = self.attention(queries, context, positions, sequence_ids, site(noise, 0))
        positions = all_positions(sequence_ids) if positions is None else positions
        x += dropout(attended, self.rate, site(noise, 1), positions)
        normed = self.up_norm(x)
        gated = self.activation(self.up(normed)).astype(x.dtype) * self.gate(normed)
        return x + dropout(self.down(gated), self.rate, site(noise, 2), positions)


class ModernBert(Family):
    layer_class = Layer
    word_activation, has_biases, tasks_share_transform = "gelu", False, True

    model_type, class_prefix, encoder_prefix = "modernbert", "ModernBert", "model."
    activation_key, encoder_parts = "hidden_activation", ("embeddings.", "layers.", "final_norm.")
    module_names: ClassVar = {
        "encoder.embeddings.tokens": "embeddings.tok_embeddings",
        "encoder.embeddings.norm": "embeddings.norm",
        "encoder.layers.#.attention_norm": "layers.#.attn_norm",
        "encoder.layers.#.attention.query": "layers.#.attn.query",
        "encoder.layers.#.attention.key": "layers.#.attn.key",
        "encoder.layers.#.attention.value": "layers.#.attn.value",
        "encoder.layers.#.attention.out": "layers.#.attn.Wo",
        "encoder.layers.#.up_norm": "layers.#.mlp_norm",
        "encoder.layers.#.up": "layers.#.mlp.up",
        "encoder.layers.#.gate": "layers.#.mlp.gate",
        "encoder.layers.#.down": "layers.#.mlp.Wo",
        "encoder.final_norm": "final_norm",
        "heads.mlm": "decoder",
        "heads.mlm.dense": "head.dense",
        "heads.mlm.norm": "head.norm",
        **{
            f"heads.{head}.{ours}": theirs
            for head in ("sequence", "span", "tag")
            for ours, theirs in [
                ("transform.dense", "head.dense"),
                ("transform.norm", "head.norm"),
                ("dense", "classifier"),
            ]
        },
    }
    config_names: ClassVar = {
        "vocab_size": "vocab_size",
        "layers": "num_hidden_layers",
        "width": "hidden_size",
        "heads": "num_attention_heads",
        "ffn_width": "intermediate_size",
        "max_positions": "max_position_embeddings",
        "dropout": "mlp_dropout",
        "attention_dropout": "attention_dropout",
        "head_dropout": "classifier_dropout",
        "norm_epsilon": "norm_eps",
        "window": "local_attention",
        "global_every": "global_attn_every_n_layers",
        "rotary_bases": "rotary_bases",
        "sequence_pooling": "classifier_pooling",
    }
    config_defaults: ClassVar = {
        "vocab_size": 50_368,
        "num_hidden_layers": 22,
        "intermediate_size": 1152,
        "max_position_embeddings": 8192,
        "mlp_dropout": 0.0,
        "attention_dropout": 0.0,
        "classifier_dropout": 0.0,
        "norm_eps": 1e-5,
    }
    plain_config: ClassVar = {"classifier_activation": "gelu"} | dict.fromkeys(
        ["attention_bias", "mlp_bias", "norm_bias", "classifier_bias", "rope_scaling"]
    )
    tied_weights: ClassVar = {"decoder.weight": "embeddings.tok_embeddings.weight"}
    buffers = ()

    def after_reading(self, settings: Json, tensors: Tensors) -> None:
        settings["rotary_bases"] = _stated_bases(settings)
        if kinds := settings.get("layer_types"):
            every = settings["global_attn_every_n_layers"] = [*kinds, _GLOBAL].index(_GLOBAL, 1)
            require(
                kinds == _layer_types(len(kinds), every), "bertjax reads only layer_types that repeat evenly."
            )
        for name in list(tensors):
            for joined, parts in _JOINED.items():
                if re.fullmatch(rf"layers\.\d+\.{joined}\.weight", name):
                    matrices = np.array_split(tensors.pop(name), len(parts))
                    tensors |= {
                        name.replace(joined, part): x for part, x in zip(parts, matrices, strict=True)
                    }

    def before_writing(self, settings: Json, tensors: Tensors) -> None:
        # Under the keys of transformers 4, which version 5 reads too.
        settings["global_rope_theta"], settings["local_rope_theta"] = settings.pop("rotary_bases")
        settings["embedding_dropout"] = settings["mlp_dropout"]
        if settings["classifier_dropout"] is None:
            settings["classifier_dropout"] = settings["mlp_dropout"]
        for number in range(settings["num_hidden_layers"]):
            for joined, parts in _JOINED.items():
                matrices = [tensors.pop(f"layers.{number}.{part}.weight") for part in parts]
                tensors[f"layers.{number}.{joined}.weight"] = np.concatenate(matrices)

    def embeddings(self, config: ModelConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> Embeddings:
        require(
            config.width // config.heads % 2 == 0,
            f"rotary positions need heads of an even width, and {config.width} / {config.heads} is odd.",
        )
        return Embeddings(config, dtype, rngs)

    def final_norm(self, config: ModelConfig) -> LayerNorm:
        return LayerNorm(config.width, config.norm_epsilon, bias=False)

    def repeats(self, config: ModelConfig) -> tuple[int, int]:
        return 1, config.global_every

    def reaches(self, config: ModelConfig) -> tuple[int | None, ...]:
        return None, config.window // 2

    def costs(self, config: ModelConfig) -> Costs:
        width, units = config.width, config.ffn_width
        pooler = width * (width + 1) if config.pooler else 0
        # The final norm makes up for the one that the first layer lacks.
        layer, embeddings = 4 * width**2 + 3 * width * units + 2 * width, (config.vocab_size + 1) * width
        return Costs(layer, embeddings + pooler, width + 2 * units, config.heads)

    def layer_multiplications(self, config: ModelConfig, length: int, queries: int) -> int:
        global_layers = sum(_is_global(config, number) for number in range(config.layers))
        local_keys = (config.layers - global_layers) * keys_per_query(length, config.window // 2)
        mean_keys = (global_layers * length + local_keys) // config.layers
        keys_and_values = 2 * length * config.width**2
        return keys_and_values + queries * config.width * (
            2 * config.width + 3 * config.ffn_width + 2 * mean_keys
        )

    def pretraining_head_parameters(self, config: ModelConfig) -> int:
        masked_words = config.width * (config.width + 1) + config.vocab_size
        return masked_words + (2 * (config.width + 1) if config.pooler else 0)


def _layer_types(layers: int, every: int) -> list[str]:
    return [_LOCAL if number % every else _GLOBAL for number in range(layers)]


def _stated_bases(settings: Json) -> list[float]:
    """From the keys of transformers 5, or else those of version 4."""
    bases: list[Any] = []
    for kind, key, usual in zip(
        (_GLOBAL, _LOCAL), ("global_rope_theta", "local_rope_theta"), ModelConfig.rotary_bases, strict=True
    ):
        stated = (settings.get("rope_parameters") or {}).get(kind) or {}
        method = stated.get("rope_type", "default")
        require(
            method == "default", f"bertjax reads only plain rotary positions, and not the rope_type {method}."
        )
        bases.append(stated.get("rope_theta", settings.get(key, usual)))
    return bases
