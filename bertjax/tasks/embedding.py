"""Vectors for texts: a task with no head."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from bertjax.batch import Inputs
from bertjax.data.columns import Columns
from bertjax.data.examples import Example
from bertjax.data.units import Unit
from bertjax.model.dropout import Noise
from bertjax.model.heads import Network
from bertjax.model.layers import gather, last_columns, same_sequence
from bertjax.settings import Pooling, TextSettings
from bertjax.tasks.base import Encoded, Parser, Prediction, TextTask, text_of


@dataclass(frozen=True)
class Embedding(TextTask):
    pooling: Pooling
    layers: tuple[int, ...]
    normalize: bool

    @property
    def every_token(self) -> bool:
        return self.pooling == "tokens"

    @property
    def chunk_characters(self) -> int:
        # With a vector for each token, outputs are a thousand times the size of their text.
        return super().chunk_characters // (8 if self.every_token else 1)

    def parser(self, columns: Columns, settings: TextSettings, labelled: bool) -> Parser:
        if columns.has("text", "text_pair") and not settings.text_column:
            raise columns.error("pairs, and embed takes single texts", " Choose one with --text-column.")
        column = self.text_column(columns, settings)
        return lambda place, record: Example(place, (text_of(record, column, labelled),))

    def encode(self, examples: Sequence[Example], training: bool = False) -> Iterator[Encoded]:
        for pieces in self.tokenizer.encode([each.texts[0] for each in examples]):
            ids, parts, cut = self.cut_sequence(pieces)
            columns = range(len(ids) if self.every_token else 1)
            yield Encoded([Unit(ids, parts, columns, columns, columns)], cut)

    def forward(self, network: Network, inputs: Inputs, columns: Array, noise: Noise | None = None) -> Array:
        encoder, sequence_ids = network.encoder, jnp.asarray(inputs.sequence_ids)
        if self.pooling == "cls" and encoder.config.causal:
            columns = last_columns(sequence_ids, columns)
        states = encoder.hidden_states(inputs, columns if self.pooling == "cls" else None)

        def pooled(layer: int) -> Array:
            if self.pooling == "mean":
                members = same_sequence(sequence_ids, columns).astype(jnp.float32)
                return jnp.matmul(members, states[layer], precision="highest") / members.sum(
                    -1, keepdims=True
                )
            at_columns = self.pooling == "cls" and layer == encoder.config.layers
            return states[layer] if at_columns else gather(states[layer], columns)

        vectors = jnp.concatenate([pooled(each) for each in self.layers], -1)
        if self.normalize:
            vectors /= jnp.maximum(jnp.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
        return vectors

    def decode(self, example: Example, encoded: Encoded, outputs: list[np.ndarray]) -> Prediction:
        tokens = (
            [self.tokenizer.vocabulary[each] for each in encoded.units[0].token_ids]
            if self.every_token
            else None
        )
        return {"vectors": outputs[0], "tokens": tokens}
