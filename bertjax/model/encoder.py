"""A transformer encoder over packed rows. Its family gives the embeddings and the layer."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Float, Int

from bertjax.batch import Inputs
from bertjax.config.schema import ModelConfig
from bertjax.errors import UsageError, require
from bertjax.model.activations import Activation, get_activation, name_of
from bertjax.model.dropout import Noise, dropout, site
from bertjax.model.families.catalog import family_of
from bertjax.model.layers import Dense, all_positions, by_name
from bertjax.model.ops.kernels import Kernel


class Encoder(nnx.Module):
    """Token ids in, hidden states out.

    `activation` takes any function in place of the one that `config` names, and `self.config` then names
    that. `dtype` is the type of the matrix products and, on an accelerator, of the arrays between them.
    Weights, the norms' statistics, softmax and the outputs are always float32.

    The other options leave the result as it is. `kernel` is one of `KERNELS`, for fused attention. `remat`
    recomputes each layer in the backward pass. `scan` compiles one layer for all but the last. Turn `checks`
    off if you know that no sequence is longer than the model's positions. `rngs` gives the initial weights.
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
        checks: bool = True,
    ) -> None:
        if activation is not None:
            config = replace(config, activation=name_of(activation, config.activation))
        self.config = config
        self.dtype = dtype
        self.remat = remat
        self.scan = scan
        self.checks = checks
        self.activation = activation or get_activation(config.activation)
        family, part = family_of(config), by_name(rngs)
        self.embeddings = family.embeddings(config, dtype, part("embeddings"))
        self.layers = nnx.List(
            family.layer_class(config, n, self.activation, dtype, kernel, part(str(n)))
            for n in range(config.layers)
        )
        self.final_norm = family.final_norm(config)
        self.pooler = Dense(config.width, config.width, dtype, part("pooler")) if config.pooler else None

    def __call__(
        self, inputs: Inputs, columns: Int[ArrayLike, "rows slots"] | None = None, noise: Noise | None = None
    ) -> Float[Array, "rows slots width"]:
        """The last layer's output at those `columns` of each row, or at all. With `noise`, dropout is on."""
        return self.hidden_states(inputs, None if columns is None else jnp.asarray(columns), noise)[-1]

    def hidden_states(
        self, inputs: Inputs, positions: Int[Array, "rows slots"] | None = None, noise: Noise | None = None
    ) -> list[Array]:
        """The embeddings and each layer's output. The last layer works only at `positions`."""
        if self.checks:
            _require_within(self.config, inputs)
        sequence_ids = jnp.asarray(inputs.sequence_ids)
        x = dropout(self.embeddings(inputs), self.config.dropout, site(noise, 0), all_positions(sequence_ids))

        def apply(layer: Any, depth: ArrayLike, x: Array, positions: Array | None = None) -> Array:
            return layer(x, positions, sequence_ids, site(noise, depth))

        def carry_and_keep(x: Array, layers_and_depth: tuple[list[Any], Array]) -> tuple[Array, list[Array]]:
            layers, depth = layers_and_depth
            outputs = [x := apply(layer, depth + number, x) for number, layer in enumerate(layers)]
            return x, outputs

        def unroll(layers: list[Any]) -> None:
            for layer in layers:
                states.append(apply(layer, len(states), states[-1]))

        apply = jax.checkpoint(apply) if self.remat else apply
        states, (*inner, last) = [x], self.layers
        first, period = family_of(self.config).repeats(self.config)
        starts = range(first, len(inner) - period + 1, period) if self.scan else ()
        if starts:
            unroll(inner[:first])
            rounds = [inner[start : start + period] for start in starts]
            stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), *rounds), jnp.array(starts) + 1
            x, outputs = jax.lax.scan(carry_and_keep, states[-1], stacked)
            states += [output[number] for number in range(len(starts)) for output in outputs]
            states[-1] = x  # The same values, but then nothing needs the others unless they are asked for.
        unroll(inner[len(states) - 1 :])
        x = apply(last, len(self.layers), states[-1], positions)
        states.append(self.final_norm(x) if self.final_norm else x)
        return [state.astype(jnp.float32) for state in states]

    def pool(self, first_tokens: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        """A vector for a whole sequence, from the last layer's output at its first token."""
        if self.pooler is None:
            raise UsageError("this encoder was built without a pooler.")
        return get_activation(family_of(self.config).pooler_activation)(self.pooler(first_tokens))


def _require_within(config: ModelConfig, inputs: Inputs) -> None:
    """An id beyond its table would make the outputs NaN."""

    def require_short(positions: Any) -> None:
        length = int(np.max(positions, initial=0)) + 1
        require(
            length <= config.max_positions,
            f"a sequence has {length:,} tokens, and the model has {config.max_positions:,} positions. Cut "
            "it, as `inputs(texts, max_len)` does.",
        )

    if not isinstance(inputs.positions, jax.core.Tracer):
        require_short(np.asarray(inputs.positions))
    elif inputs.positions.shape[1] > config.max_positions:  # It may hold several sequences.
        jax.debug.callback(require_short, inputs.positions)
    for ids, size, what in (
        (inputs.token_ids, config.vocab_size, "token"),
        (inputs.type_ids, config.type_vocab_size, "segment"),
    ):
        if not isinstance(ids, jax.core.Tracer):
            largest = np.asarray(ids).max(initial=0)
            require(largest < size, f"there is the {what} id {largest}, and the model has only {size:,}.")
