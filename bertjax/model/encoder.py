"""The BERT encoder (Devlin et al. 2019), over packed rows."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Float, Int

from bertjax.batch import Inputs
from bertjax.config import ModelConfig
from bertjax.errors import UsageError
from bertjax.model.activations import Activation, get_activation, name_of
from bertjax.model.attention import Attention
from bertjax.model.dropout import Noise, dropout, site
from bertjax.model.kernels import Kernel
from bertjax.model.layers import Dense, LayerNorm, all_columns, by_name, gather, initial_matrix


class Embeddings(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.tokens = initial_matrix(config.vocab_size, config.width, rngs)
        self.positions = initial_matrix(config.max_positions, config.width, rngs)
        self.types = initial_matrix(config.type_vocab_size, config.width, rngs)
        self.norm = LayerNorm(config.width, config.norm_epsilon)

    def __call__(self, inputs: Inputs) -> Float[Array, "rows length width"]:
        # Indexing would clamp an id that is out of range. `take` gives NaN, which cannot pass unseen.
        return self.norm(
            jnp.take(self.tokens[...], inputs.token_ids, axis=0)
            + jnp.take(self.positions[...], inputs.positions, axis=0)
            + jnp.take(self.types[...], inputs.type_ids, axis=0)
        )


class Layer(nnx.Module):
    def __init__(
        self,
        config: ModelConfig,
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
        columns: Int[Array, "rows queries"] | None,
        sequence_ids: Int[Array, "rows length"],
        noise: Noise | None,
    ) -> Float[Array, "rows queries width"]:
        """The output at `columns`, or everywhere."""
        x = context if columns is None else gather(context, columns)
        attended = self.attention(x, context, columns, sequence_ids, site(noise, 0))
        columns = all_columns(sequence_ids) if columns is None else columns
        x = self.attention_norm(x + dropout(attended, self.rate, site(noise, 1), columns))
        transformed = self.down(self.activation(self.up(x)))
        return self.output_norm(x + dropout(transformed, self.rate, site(noise, 2), columns))


class Encoder(nnx.Module):
    """Token ids in, hidden states out.

    `activation` takes any function in place of the one that `config` names, and `self.config` then names
    that. `dtype` is the type of the matrix products. Weights, norms and softmax are always float32.

    The other options leave the result as it is. `kernel` is one of `KERNELS`, for fused attention. `remat`
    recomputes each layer in the backward pass. `scan` compiles one layer for all but the last.
    """

    def __init__(
        self,
        config: ModelConfig,
        *,
        rngs: nnx.Rngs,
        activation: Activation | None = None,
        dtype: DTypeLike = jnp.float32,
        kernel: Kernel | None = None,
        remat: bool = False,
        scan: bool = False,
    ) -> None:
        if activation is not None:
            config = replace(config, activation=name_of(activation, config.activation))
        self.config = config
        self.dtype = dtype
        self.remat = remat
        self.scan = scan
        self.activation = activation or get_activation(config.activation)
        part = by_name(rngs)
        self.embeddings = Embeddings(config, part("embeddings"))
        self.layers = nnx.List(
            Layer(config, self.activation, dtype, kernel, part(str(n))) for n in range(config.layers)
        )
        self.pooler = Dense(config.width, config.width, dtype, part("pooler")) if config.pooler else None

    def __call__(
        self, inputs: Inputs, columns: Int[Array, "rows slots"] | None = None, noise: Noise | None = None
    ) -> Float[Array, "rows slots width"]:
        """The last layer's output at `columns`, or everywhere. With `noise`, dropout is on."""
        return self.hidden_states(inputs, columns, noise)[-1]

    def hidden_states(
        self, inputs: Inputs, columns: Int[Array, "rows slots"] | None = None, noise: Noise | None = None
    ) -> list[Array]:
        """The embeddings and each layer's output. The last layer works only at `columns`."""
        sequence_ids = jnp.asarray(inputs.sequence_ids)
        x = dropout(self.embeddings(inputs), self.config.dropout, site(noise, 0), all_columns(sequence_ids))

        def apply(layer: Layer, depth: ArrayLike, x: Array, columns: Array | None = None) -> Array:
            return layer(x, columns, sequence_ids, site(noise, depth))

        apply = jax.checkpoint(apply) if self.remat else apply
        states, (*inner, last) = [x], self.layers
        if self.scan and inner:
            stacked = jax.tree.map(lambda *each: jnp.stack(each), *inner), jnp.arange(len(inner)) + 1
            x, outputs = jax.lax.scan(lambda x, each: (apply(*each, x),) * 2, x, stacked)
            states += list(outputs)
        else:
            for depth, layer in enumerate(inner, 1):
                states.append(x := apply(layer, depth, x))
        return [*states, apply(last, len(self.layers), x, columns)]

    def pool(self, first_tokens: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        if self.pooler is None:
            raise UsageError("this encoder was built without a pooler.")
        return jnp.tanh(self.pooler(first_tokens))
