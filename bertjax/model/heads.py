"""Heads, and the network that joins them to an encoder."""

from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from bertjax.batch import Inputs
from bertjax.config import ModelConfig
from bertjax.model.dropout import Noise
from bertjax.model.encoder import Encoder
from bertjax.model.layers import Dense, LayerNorm, initial_vector
from bertjax.model.matmul import matmul
from bertjax.weights import Weights, weights_of


class TokenHead(nnx.Module):
    """Vocabulary logits, through the encoder's own token embeddings."""

    def __init__(self, encoder: Encoder, rngs: nnx.Rngs) -> None:
        config = encoder.config
        self.dense = Dense(config.width, config.width, encoder.dtype, rngs)
        self.norm = LayerNorm(config.width, config.norm_epsilon)
        self.bias = initial_vector(config.vocab_size, 0)

    def __call__(self, x: Float[Array, "slots width"], encoder: Encoder) -> Float[Array, "slots vocab"]:
        x = self.norm(encoder.activation(self.dense(x)))
        return matmul(x, encoder.embeddings.tokens[...], encoder.dtype, self.bias[...], flip_b=True)


class NextSentenceHead(nnx.Module):
    """At [CLS]: logits for "B follows A" and "B is random"."""

    def __init__(self, encoder: Encoder, rngs: nnx.Rngs) -> None:
        self.dense = Dense(encoder.config.width, 2, jnp.float32, rngs)

    def __call__(self, x: Float[Array, "slots width"], encoder: Encoder) -> Float[Array, "slots 2"]:
        return self.dense(encoder.pool(x))


HEADS = {"mlm": TokenHead, "nsp": NextSentenceHead}


class Network(nnx.Module):
    """An encoder and any of `HEADS`."""

    def __init__(
        self,
        config: ModelConfig,
        heads: Iterable[str] = ("mlm", "nsp"),
        *,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        """`options` are the encoder's."""
        self.encoder = Encoder(config, rngs=rngs, **options)
        self.heads = nnx.Dict({name: HEADS[name](self.encoder, rngs) for name in heads})

    def __call__(
        self, inputs: Inputs, columns: Mapping[str, Int[ArrayLike, "rows _"]], noise: Noise | None = None
    ) -> dict[str, Float[Array, "rows _ classes"]]:
        """Each named head's logits at its columns. Nothing is computed for the other columns."""
        hidden = self.encoder(inputs, jnp.concatenate(list(columns.values()), axis=1), noise)
        ends = list(accumulate(jnp.shape(each)[1] for each in columns.values()))
        return {
            name: self.heads[name](x.reshape(-1, x.shape[-1]), self.encoder).reshape(*x.shape[:2], -1)
            for name, x in zip(columns, jnp.split(hidden, ends[:-1], axis=1), strict=True)
        }


def abstract_network(config: ModelConfig, heads: Iterable[str], **options: Any) -> Network:
    """Shapes without values, for `with_weights` to fill."""
    return nnx.eval_shape(lambda: Network(config, heads, rngs=nnx.Rngs(0), **options))


def random_weights(network: Network, seed: int) -> Weights:
    """Initial values for a network that may be abstract."""
    return weights_of(Network(network.encoder.config, network.heads, rngs=nnx.Rngs(seed)))
