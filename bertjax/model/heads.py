"""Heads, and the network that joins them to an encoder."""

from collections.abc import Collection, Iterable, Mapping
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Float, Int

from bertjax.batch import Inputs
from bertjax.config import ModelConfig
from bertjax.model.bilstm import BiLSTM
from bertjax.model.dropout import Noise, dropout, site
from bertjax.model.encoder import Encoder
from bertjax.model.layers import Dense, LayerNorm, by_name, gather, initial_vector, last_columns
from bertjax.model.matmul import matmul
from bertjax.weights import Weights, weights_of

Hidden = Float[Array, "rows slots width"]
Logits = Float[Array, "rows slots outputs"]


class TokenHead(nnx.Module):
    """Vocabulary logits, through the encoder's own token embeddings."""

    def __init__(self, encoder: Encoder, width: int, rngs: nnx.Rngs) -> None:
        config = encoder.config
        self.dense = Dense(width, config.width, encoder.dtype, rngs)
        self.norm = LayerNorm(config.width, config.norm_epsilon)
        self.bias = initial_vector(config.vocab_size, 0)

    def _transformed(self, x: Hidden, encoder: Encoder) -> Float[Array, "targets width"]:
        return self.norm(encoder.activation(self.dense(x.reshape(-1, x.shape[-1]))))

    def __call__(self, x: Hidden, encoder: Encoder, noise: Noise | None) -> Logits:
        table = encoder.embeddings.tokens[...]
        logits = matmul(self._transformed(x, encoder), table, encoder.dtype, self.bias[...], flip_b=True)
        return logits.reshape(*x.shape[:2], -1)

    def among(
        self, x: Hidden, encoder: Encoder, own: Int[Array, " targets"], sample: Int[Array, " sample"]
    ) -> tuple[Float[Array, " targets"], Float[Array, "targets sample"]]:
        """Only the logits of each target's `own` token, and of a sample that all share."""
        flat, table, bias = self._transformed(x, encoder), encoder.embeddings.tokens[...], self.bias[...]
        others = matmul(flat, table[sample], encoder.dtype, bias[sample], flip_b=True)
        return (flat * table[own]).sum(-1) + bias[own], others


class NextSentenceHead(nnx.Module):
    """At [CLS]: logits for "B follows A" and "B is random"."""

    def __init__(self, encoder: Encoder, width: int, rngs: nnx.Rngs) -> None:
        self.dense = Dense(width, 2, jnp.float32, rngs)

    def __call__(self, x: Hidden, encoder: Encoder, noise: Noise | None) -> Logits:
        return self.dense(encoder.pool(x))


class TagHead(nnx.Module):
    """At any token: a logit for each tag."""

    def __init__(self, encoder: Encoder, width: int, rngs: nnx.Rngs) -> None:
        self.dense = Dense(width, encoder.config.outputs, jnp.float32, rngs)

    def __call__(self, x: Hidden, encoder: Encoder, noise: Noise | None) -> Logits:
        config = encoder.config
        rate = config.dropout if config.head_dropout is None else config.head_dropout
        return self.dense(dropout(x, rate, noise, jnp.arange(x.shape[1])[None]))


class SequenceHead(TagHead):
    """At [CLS]: a logit for each class, or one number, for the whole sequence."""

    def __call__(self, x: Hidden, encoder: Encoder, noise: Noise | None) -> Logits:
        return super().__call__(encoder.pool(x) if encoder.config.pooler else x, encoder, noise)


class SpanHead(TagHead):
    """At any token: logits that the answer starts there, and that it ends there. It has no dropout."""

    def __call__(self, x: Hidden, encoder: Encoder, noise: Noise | None) -> Logits:
        return self.dense(x)


HEADS = {
    "mlm": TokenHead,
    "nsp": NextSentenceHead,
    "sequence": SequenceHead,
    "span": SpanHead,
    "tag": TagHead,
}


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
        part = by_name(rngs)
        width = config.width * max(len(config.features), 1)
        self.bilstm = (
            BiLSTM(width, config.width, self.encoder.dtype, part("bilstm")) if config.bilstm else None
        )
        width = 2 * self.bilstm.half if self.bilstm else width
        # An LSTM's outputs start out small, and a head on them would take hundreds of steps to move.
        self.bilstm_norm = LayerNorm(width, 1e-6) if config.bilstm else None
        self.heads = nnx.Dict({name: HEADS[name](self.encoder, width, part(name)) for name in heads})

    def __call__(
        self, inputs: Inputs, columns: Mapping[str, Int[ArrayLike, "rows _"]], noise: Noise | None = None
    ) -> dict[str, Logits]:
        """Each named head's logits at its columns. As little as possible is computed for the others."""
        hidden, noise = self.for_heads(inputs, columns, noise), site(noise, len(self.encoder.layers) + 1)
        return {name: self.heads[name](x, self.encoder, noise) for name, x in hidden.items()}

    def for_heads(
        self, inputs: Inputs, columns: Mapping[str, Int[ArrayLike, "rows _"]], noise: Noise | None
    ) -> dict[str, Hidden]:
        wanted = jnp.concatenate(list(columns.values()), axis=1)
        hidden = self._read(inputs, wanted, "sequence" in columns, noise)
        ends = list(accumulate(jnp.shape(each)[1] for each in columns.values()))
        return dict(zip(columns, jnp.split(hidden, ends[:-1], axis=1), strict=True))

    def _read(
        self, inputs: Inputs, columns: Int[Array, "rows slots"], whole: bool, noise: Noise | None
    ) -> Hidden:
        """What the heads see. With `whole`, each column is a [CLS] and stands for its sequence."""
        config, sequence_ids = self.encoder.config, jnp.asarray(inputs.sequence_ids)
        # Going from left to right, only the last token has seen the whole sequence.
        ends = last_columns(sequence_ids, columns) if whole and (config.causal or self.bilstm) else columns
        if config.features:
            states = self.encoder.hidden_states(inputs)
            x = jax.lax.stop_gradient(jnp.concatenate([states[each] for each in config.features], -1))
        elif self.bilstm:
            x = self.encoder(inputs, noise=noise)
        else:
            return self.encoder(inputs, ends, noise)
        if not (self.bilstm and self.bilstm_norm):
            return gather(x, ends)
        forward, backward = jnp.split(self.bilstm(x, sequence_ids), 2, -1)
        return self.bilstm_norm(jnp.concatenate([gather(forward, ends), gather(backward, columns)], -1))


def abstract_network(config: ModelConfig, heads: Iterable[str], **options: Any) -> Network:
    """Shapes without values, for `with_weights` to fill."""
    return nnx.eval_shape(lambda: Network(config, heads, rngs=nnx.Rngs(0), **options))


def with_precision(network: Network, dtype: DTypeLike) -> Network:
    """An abstract twin whose matrix products have another type."""
    # The model's own function, since its name may have been registered anew.
    return abstract_network(
        network.encoder.config, network.heads, dtype=dtype, activation=network.encoder.activation
    )


def random_weights(network: Network, seed: int, names: Collection[str] | None = None) -> Weights:
    """Initial values for a network that may be abstract: all of them, or those named."""

    def values(key: Array) -> Weights:
        config, activation = network.encoder.config, network.encoder.activation
        weights = weights_of(Network(config, network.heads, rngs=nnx.Rngs(key), activation=activation))
        return {name: weights[name] for name in (weights if names is None else names)}

    # Compiled, only the named ones are computed. Uncompiled, equal shapes share their compilation.
    return (values if names is None else jax.jit(values))(jax.random.key(seed))
