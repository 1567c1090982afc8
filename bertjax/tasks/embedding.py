"""Vectors for texts: a task with no head."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from bertjax.batch import Inputs
from bertjax.config.settings import TextSettings
from bertjax.data.finetuning.examples import Example
from bertjax.data.finetuning.units import Unit
from bertjax.data.tables.columns import Columns
from bertjax.errors import require
from bertjax.model.activations import get_activation
from bertjax.model.dropout import Noise
from bertjax.model.embedder import Embedder, Projection
from bertjax.model.layers import gather, last_positions, same_sequence
from bertjax.model.network import Network
from bertjax.tasks.base import Encoded, Parser, Prediction, TextTask, text_of
from bertjax.tasks.search.ranking import of_length_one


@dataclass(frozen=True)
class Embedding(TextTask):
    embedder: Embedder
    """The model's own settings. The fields after it replace its pooling, normalisation and prompt."""
    poolings: tuple[str, ...]
    layers: tuple[int, ...]
    normalize: bool
    prompt: str
    dimensions: int | None = None
    """How many of a vector's first values are kept, before it is scaled."""
    projects: bool = field(default=True, kw_only=True)
    """Whether the embedder's dense layers and its cut apply."""

    @property
    def every_token(self) -> bool:
        return self.poolings == ("tokens",)

    @property
    def chunk_characters(self) -> int:
        # With a vector for each token, outputs are a thousand times the size of their text.
        return super().chunk_characters // (8 if self.every_token else 1)

    def width(self, hidden: int) -> int:
        """Of a vector, from that of the encoder."""
        width = hidden * len(self.layers) * len(self.poolings)
        for weight, *_ in self.embedder.projections if self.projects else ():
            require(
                weight.shape[1] == width,
                f"the model's dense layer takes {weight.shape[1]} values, and this pooling gives {width}. "
                "Leave out --pooling, or add --plain.",
            )
            width = len(weight)
        width = min(width, (self.projects and self.embedder.truncate) or width)
        require((self.dimensions or 0) <= width, f"a vector has {width} values, not {self.dimensions}.")
        return self.dimensions or width

    def parser(self, columns: Columns, settings: TextSettings, labelled: bool) -> Parser:
        if columns.has("text", "text_pair") and not settings.text_column:
            raise columns.error("pairs, and embed takes single texts", " Choose one with --text-column.")
        column = self.text_column(columns, settings)
        return lambda place, record: Example(place, (text_of(record, column, labelled),))

    def _tokens(self, texts: list[str]) -> list[list[int]]:
        texts = [self.prompt + text for text in texts]
        return self.tokenizer.encode([text.lower() for text in texts] if self.embedder.lowercase else texts)

    @cached_property
    def _unpooled(self) -> int:
        """How many of a sequence's first tokens the pooling leaves out: none, or all before the text."""
        if self.embedder.pools_prompt or not self.prompt:
            return 0
        return len(self.cut_sequence(self._tokens([""])[0])[0]) - len(self.tokenizer.frame.closing)

    def encode(self, examples: Sequence[Example], training: bool = False) -> Iterator[Encoded]:
        for pieces in self._tokens([example.texts[0] for example in examples]):
            ids, parts, cut = self.cut_sequence(pieces)
            positions = range(len(ids)) if self.every_token else [min(self._unpooled, len(ids) - 1)]
            yield Encoded([Unit(ids, parts, positions, positions, positions)], cut)

    def forward(
        self, network: Network, inputs: Inputs, positions: Array, noise: Noise | None = None
    ) -> Array:
        """Each of `positions` is the first that its sequence pools."""
        encoder = network.encoder
        if self.poolings == ("cls",) and encoder.config.causal:
            positions = last_positions(jnp.asarray(inputs.sequence_ids), positions)
        if self.poolings == ("cls",) and self.layers in ((-1,), (encoder.config.layers,)):
            vectors = encoder(inputs, positions, noise)
        else:
            states = encoder.hidden_states(inputs, noise=noise)
            parts = [
                _pool(pooling, states[n], inputs, positions) for n in self.layers for pooling in self.poolings
            ]
            vectors = jnp.concatenate(parts, -1)
        for weight, bias, activation in self._projections(network):
            vectors = jnp.matmul(vectors, weight.T, precision="highest") + bias
            vectors = get_activation(activation)(vectors) if activation else vectors
        vectors = vectors[..., : self.dimensions]
        return (of_length_one(vectors) if self.normalize else vectors)[
            ..., : self.width(encoder.config.width)
        ]

    def _projections(self, network: Network) -> Sequence[Projection]:
        """With the network's weights, if it holds them."""
        own = self.embedder.projections if self.projects else ()
        if "embed" not in network.heads:
            return own
        head = network.heads["embed"]
        return [
            Projection(head.matrices[number][...], head.biases[number][...], activation)
            for number, (*_, activation) in enumerate(own)
        ]

    def decode(self, example: Example, encoded: Encoded, outputs: list[np.ndarray]) -> Prediction:
        ids = encoded.units[0].token_ids
        tokens = [self.tokenizer.vocabulary[token_id] for token_id in ids] if self.every_token else None
        return {"vectors": outputs[0], "tokens": tokens}


def _pool(
    pooling: str, states: Float[Array, "rows length width"], inputs: Inputs, firsts: Int[Array, "rows slots"]
) -> Float[Array, "rows slots width"]:
    """Over each sequence's tokens from its position in `firsts` on."""
    sequence_ids = jnp.asarray(inputs.sequence_ids)
    if pooling in ("cls", "tokens"):
        return gather(states, firsts)
    if pooling == "lasttoken":
        return gather(states, last_positions(sequence_ids, firsts))
    members = same_sequence(sequence_ids, firsts) & (jnp.arange(states.shape[1]) >= firsts[..., None])
    if pooling == "max":  # A slot at a time, or it would hold the states once for each.
        maxima = jax.lax.map(
            lambda own: jnp.where(own[..., None], states, -jnp.inf).max(1), members.swapaxes(0, 1)
        )
        return maxima.swapaxes(0, 1)
    weights = members.astype(jnp.float32)
    if pooling == "weightedmean":
        weights *= jnp.asarray(inputs.positions)[:, None] + 1
    total = weights.sum(-1, keepdims=True)
    sums = jnp.matmul(weights, states, precision="highest")
    return sums / (jnp.sqrt(total) if pooling == "mean_sqrt_len_tokens" else total)
