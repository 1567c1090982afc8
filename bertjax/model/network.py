"""An encoder joined to its heads."""

import re
from collections.abc import Collection, Iterable, Mapping
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Int

from bertjax.batch import Inputs
from bertjax.config.schema import ModelConfig
from bertjax.errors import require
from bertjax.model.activations import Activation
from bertjax.model.bilstm import BiLSTM
from bertjax.model.dropout import Noise, site
from bertjax.model.encoder import Encoder
from bertjax.model.heads import HEADS, Hidden, Logits
from bertjax.model.layers import LayerNorm, by_name, gather, last_positions, same_sequence
from bertjax.model.ops.kernels import Kernel
from bertjax.weights import Weights, weights_of


class Network(nnx.Module):
    """An encoder as in `config`, and `heads` by name: mlm, nsp, sequence, span, tag or an objective's.

    `rngs`, `activation`, `dtype`, `kernel`, `remat`, `scan` and `checks` are as for `Encoder`.
    """

    def __init__(
        self,
        config: ModelConfig,
        heads: Iterable[str] = ("mlm", "nsp"),
        *,
        rngs: nnx.Rngs,
        activation: Activation | None = None,
        dtype: DTypeLike = jnp.float32,
        kernel: Kernel | None = None,
        remat: bool = False,
        scan: bool = False,
        checks: bool = True,
    ) -> None:
        heads = list(heads)
        for name in heads:
            require(
                name in HEADS,
                f"the head {name} is not known. If it is your objective's, call bertjax.register_objective, "
                "or name its module with --import.",
            )
        self.encoder = Encoder(
            config,
            rngs=rngs,
            activation=activation,
            dtype=dtype,
            kernel=kernel,
            remat=remat,
            scan=scan,
            checks=checks,
        )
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
        self, inputs: Inputs, positions: Mapping[str, Int[ArrayLike, "rows _"]], noise: Noise | None = None
    ) -> dict[str, Logits]:
        """Each named head's logits at its positions. As little as possible is computed for the others."""
        hidden, noise = self.for_heads(inputs, positions, noise), site(noise, len(self.encoder.layers) + 1)
        return {name: self.heads[name](x, self.encoder, noise) for name, x in hidden.items()}

    def for_heads(
        self, inputs: Inputs, positions: Mapping[str, Int[ArrayLike, "rows _"]], noise: Noise | None
    ) -> dict[str, Hidden]:
        wanted = jnp.concatenate(list(positions.values()), axis=1)
        hidden = self._read(inputs, wanted, "sequence" in positions, noise)
        ends = list(accumulate(jnp.shape(position)[1] for position in positions.values()))
        return dict(zip(positions, jnp.split(hidden, ends[:-1], axis=1), strict=True))

    def _read(
        self, inputs: Inputs, positions: Int[Array, "rows slots"], whole: bool, noise: Noise | None
    ) -> Hidden:
        """What the heads see. With `whole`, each position starts a sequence, and stands for all of it."""
        config, sequence_ids = self.encoder.config, jnp.asarray(inputs.sequence_ids)
        # Going from left to right, only the last token has seen the whole sequence.
        ends = (
            last_positions(sequence_ids, positions) if whole and (config.causal or self.bilstm) else positions
        )
        averaged = whole and config.sequence_pooling == "mean"
        if config.features:
            states = self.encoder.hidden_states(inputs)
            x = jax.lax.stop_gradient(jnp.concatenate([states[feature] for feature in config.features], -1))
        elif self.bilstm or averaged or positions.shape[1] >= sequence_ids.shape[1]:
            x = self.encoder(inputs, noise=noise)
        else:
            return self.encoder(inputs, ends, noise)
        if not (self.bilstm and self.bilstm_norm):
            return sequence_means(x, sequence_ids, positions) if averaged else gather(x, ends)
        forward, backward = jnp.split(self.bilstm(x, sequence_ids), 2, -1)
        return self.bilstm_norm(jnp.concatenate([gather(forward, ends), gather(backward, positions)], -1))


def sequence_means(
    x: Hidden, sequence_ids: Int[Array, "rows length"], positions: Int[Array, "rows slots"]
) -> Hidden:
    """Of the sequences at `positions`."""
    members = same_sequence(sequence_ids, positions).astype(x.dtype)
    return jnp.matmul(members, x, precision="highest") / members.sum(-1, keepdims=True)


def abstract_network(config: ModelConfig, heads: Iterable[str], **options: Any) -> Network:
    """Shapes without values, for `with_weights` to fill."""
    return nnx.eval_shape(lambda: Network(config, heads, rngs=nnx.Rngs(0), **options))


def with_precision(network: Network, dtype: DTypeLike, kernel: Kernel | None = None) -> Network:
    """An abstract twin whose matrix products have another type, for inputs that are known to fit."""
    # The model's own function, since its name may have been registered anew.
    activation = network.encoder.activation
    return abstract_network(
        network.encoder.config, network.heads, dtype=dtype, activation=activation, kernel=kernel, checks=False
    )


def random_weights(network: Network, seed: int, names: Collection[str] | None = None) -> Weights:
    """Initial values for a network that may be abstract: all of them, or those named."""

    def values(key: Array) -> Weights:
        config, activation = network.encoder.config, network.encoder.activation
        weights = weights_of(Network(config, network.heads, rngs=nnx.Rngs(key), activation=activation))
        return {name: weights[name] for name in (weights if names is None else names)}

    # Compiled, only the named ones are computed. Uncompiled, equal shapes share their compilation.
    return (values if names is None else jax.jit(values))(jax.random.key(seed))


def inherited(network: Network, known: Weights) -> Weights:
    """Of another model's weights, those that a network with a new head starts from."""
    wanted = weights_of(network)
    found = {name: weight for name, weight in known.items() if name.startswith("encoder.")}
    for name, weight in known.items():
        if part := re.fullmatch(r"heads\.(?:mlm|\w+\.transform)\.((?:dense|norm)\.\w+)", name):
            for new in (f"heads.{head}.transform.{part[1]}" for head in network.heads):
                if new in wanted and wanted[new].shape == weight.shape:
                    found[new] = weight
    return found
