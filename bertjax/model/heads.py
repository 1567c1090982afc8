"""Heads: from the encoder's output at some positions to logits."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float, Int

from bertjax.model.activations import get_activation
from bertjax.model.dropout import Noise, dropout
from bertjax.model.encoder import Encoder
from bertjax.model.families.catalog import family_of
from bertjax.model.layers import Dense, LayerNorm, initial_matrix, initial_vector
from bertjax.model.ops.matmul import matmul

Hidden = Float[Array, "rows slots width"]
Logits = Float[Array, "rows slots outputs"]


class Transform(nnx.Module):
    """A dense layer to the embeddings' width, an activation and a norm."""

    def __init__(self, encoder: Encoder, width: int, rngs: nnx.Rngs) -> None:
        config, bias = encoder.config, family_of(encoder.config).has_biases
        self.dense = Dense(width, config.table_width, encoder.dtype, rngs, bias=bias)
        self.norm = LayerNorm(config.table_width, config.norm_epsilon, bias=bias)

    def transformed(self, x: Float[Array, "*batch width"], encoder: Encoder) -> Float[Array, "*batch width"]:
        own = family_of(encoder.config).word_activation
        activation = get_activation(own) if own else encoder.activation
        return self.norm(activation(self.dense(x)))


class TokenHead(Transform):
    """Vocabulary logits, through the encoder's own token embeddings."""

    def __init__(self, encoder: Encoder, width: int, rngs: nnx.Rngs) -> None:
        super().__init__(encoder, width, rngs)
        self.bias = initial_vector(encoder.config.vocab_size, 0)

    def _transformed(self, x: Hidden, encoder: Encoder) -> Float[Array, "targets width"]:
        return self.transformed(x.reshape(-1, x.shape[-1]), encoder)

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


class LinearHead(nnx.Module):
    """At any token: that many outputs."""

    def __init__(self, outputs: int, width: int, rngs: nnx.Rngs) -> None:
        self.dense = Dense(width, outputs, jnp.float32, rngs)

    def __call__(self, x: Hidden, encoder: Encoder, noise: Noise | None) -> Logits:
        return self.dense(x)


class TagHead(nnx.Module):
    """At any token: a logit for each tag."""

    def __init__(self, encoder: Encoder, width: int, rngs: nnx.Rngs) -> None:
        config = encoder.config
        self.transform = Transform(encoder, width, rngs) if family_of(config).tasks_share_transform else None
        self.dense = Dense(config.table_width if self.transform else width, config.outputs, jnp.float32, rngs)

    def _transformed(self, x: Hidden, encoder: Encoder) -> Hidden:
        return self.transform.transformed(x, encoder) if self.transform else x

    def __call__(self, x: Hidden, encoder: Encoder, noise: Noise | None) -> Logits:
        config = encoder.config
        rate = config.dropout if config.head_dropout is None else config.head_dropout
        return self.dense(dropout(self._transformed(x, encoder), rate, noise, jnp.arange(x.shape[1])[None]))


class SequenceHead(TagHead):
    """At [CLS]: a logit for each class, or one number, for the whole sequence."""

    def __call__(self, x: Hidden, encoder: Encoder, noise: Noise | None) -> Logits:
        return super().__call__(encoder.pool(x) if encoder.config.pooler else x, encoder, noise)


class SpanHead(TagHead):
    """At any token: logits that the answer starts there, and that it ends there. It has no dropout."""

    def __call__(self, x: Hidden, encoder: Encoder, noise: Noise | None) -> Logits:
        return self.dense(self._transformed(x, encoder))


class EmbedHead(nnx.Module):
    """The weights of an embedder's dense layers while they are trained. `Embedding` applies them."""

    def __init__(self, encoder: Encoder, width: int, rngs: nnx.Rngs) -> None:
        widths = encoder.config.projection_widths
        self.matrices = nnx.List(
            initial_matrix(outputs, inputs, rngs) for inputs, outputs in pairwise(widths)
        )
        self.biases = nnx.List(initial_vector(outputs, 0) for outputs in widths[1:])


HEADS: dict[str, Callable[[Encoder, int, nnx.Rngs], Any]] = {
    "mlm": TokenHead,
    "nsp": NextSentenceHead,
    "sequence": SequenceHead,
    "span": SpanHead,
    "tag": TagHead,
    "embed": EmbedHead,
}
"""Each is built from the encoder and the width of what it reads. A registered objective adds its own."""
