"""Pretraining: masked words with or without next sentences, or left to right."""

from dataclasses import dataclass

import numpy as np

from bertjax.batch import Batch
from bertjax.config import Objective, RowConfig
from bertjax.data.corpus import Corpus
from bertjax.data.rows import Rows
from bertjax.model.dropout import Noise
from bertjax.model.heads import Network
from bertjax.tasks.losses import cross_entropy
from bertjax.training.task import Measures, Randomness

SCORES = ("mlm_loss", "mlm_accuracy", "nsp_loss", "nsp_accuracy")


def heads_for(objective: Objective) -> tuple[str, ...]:
    return ("mlm", "nsp") if objective == "mlm+nsp" else ("mlm",)


def objective_of(network: Network) -> Objective:
    if network.encoder.config.causal:
        return "ltr"
    return "mlm" if list(network.heads) == ["mlm"] else "mlm+nsp"


def held_out_rows(corpus: Corpus, objective: Objective, seq_len: int) -> Rows:
    """Always the paper's masks from seed 0, so that scores compare across seeds and masking settings."""
    return Rows(corpus.valid, corpus.tokenizer, RowConfig(objective=objective, seq_len=seq_len))


@dataclass(frozen=True)
class Pretraining:
    source: Rows
    rows: int
    first_step: int = 0

    def batch(self, step: int, rows: np.ndarray) -> Batch:
        return self.source.batch((step - self.first_step) * self.rows + rows)

    @staticmethod
    def measure(network: Network, batch: Batch, randomness: Randomness | None) -> Measures:
        noise = None if randomness is None else Noise.for_step(*randomness)
        logits = network(batch.inputs, {head: each.positions for head, each in batch.targets.items()}, noise)
        return {
            head: {"loss": cross_entropy(logits[head], labels), "accuracy": logits[head].argmax(-1) == labels}
            for head, (_, labels, _) in batch.targets.items()
        }
