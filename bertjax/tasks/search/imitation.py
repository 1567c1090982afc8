"""An embedder that learns another's vectors, from texts alone."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from bertjax.batch import Inputs, Targets
from bertjax.config.schema import TaskConfig
from bertjax.config.settings import TableSettings, TextSettings
from bertjax.data.finetuning.bad_rows import BadRows
from bertjax.data.finetuning.examples import Example
from bertjax.data.finetuning.matches import Prompted
from bertjax.data.tables.columns import Columns
from bertjax.data.tables.readers import Plain, Table, accepted_by
from bertjax.errors import require
from bertjax.tasks.base import Encoded, Parser, Prediction, text_of
from bertjax.tasks.search.embed import Embed
from bertjax.tasks.search.ranking import of_length_one


class Imitation(Embed):
    """It reads single texts, or pairs for their texts. Once it is taught, a text's label is a vector."""

    metrics = *Embed.metrics, "cosine"

    def metrics_for(self, examples: list[Example]) -> tuple[str, ...]:
        return super().metrics_for(examples) if is_pair(examples[0]) else ("cosine",)

    def plain_format(self, labelled: bool) -> Plain:
        return "lines"

    def tables(self, data: Any, settings: TextSettings, labelled: bool) -> Iterator[Table]:
        return super().tables(data, settings, labelled=False)

    def parser(self, columns: Columns, settings: TableSettings, labelled: bool) -> Parser:
        if settings.pair_column or accepted_by(lambda columns: self.pair_columns(columns, settings))(columns):
            return super().parser(columns, settings, True)
        column = self.text_column(columns, settings)
        return lambda place, record: Example(place, (text_of(record, column, labelled=False),))

    def with_final_labels(self, examples: list[Example], bad: BadRows) -> list[Example]:
        kinds = set(map(is_pair, examples))
        require(len(kinds) == 1, "pairs and single texts are mixed. Give the single ones as --unlabelled.")
        if True in kinds:
            return super().with_final_labels(examples, bad)
        return [example for example in examples if example.texts[0].strip()]

    def learn(self, examples: list[Example]) -> TaskConfig:
        return replace(self.config, pair=is_pair(examples[0]))

    def prompted(self, example: Example) -> list[Prompted]:
        return (
            super().prompted(example)
            if is_pair(example)
            else [(self.embedder.prompt(None), example.texts[0])]
        )

    def encode(self, examples: Sequence[Example], training: bool = False) -> Iterator[Encoded]:
        for example, encoded in zip(examples, super().encode(examples), strict=True):
            unit = encoded.units[0]._replace(labels=(example.label,), weights=(1,))
            yield encoded._replace(units=[unit]) if training else encoded

    def loss(self, logits: Array, inputs: Inputs, targets: Targets) -> Array:
        wanted = jnp.asarray(targets.labels)
        losses = ((logits - wanted) ** 2).sum(-1)
        for cut in self.config.matryoshka:
            losses += ((logits - wanted)[..., :cut] ** 2).sum(-1)
        return losses

    def score(self, examples: list[Example], predictions: list[Prediction]) -> dict[str, float]:
        if is_pair(examples[0]):
            return super().score(examples, predictions)
        wanted = {self.prompted(example)[0]: example.label for example in examples}
        pairs = [
            (wanted[text], found["vector"]) for text, found in zip(sorted(wanted), predictions, strict=True)
        ]
        return {"cosine": float(of_length_one(np.array(pairs)).prod(1).sum(-1).mean())}


def is_pair(example: Example) -> bool:
    return len(example.texts) > 1
