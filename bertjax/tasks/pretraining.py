"""Pretraining: masked words with or without next sentences, or left to right."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from bertjax.batch import Batch
from bertjax.config import Objective, RowConfig
from bertjax.data.corpus import Corpus
from bertjax.data.rows import Rows
from bertjax.model.dropout import Noise
from bertjax.model.heads import Network, TokenHead
from bertjax.tasks.losses import cross_entropy, is_likeliest
from bertjax.tasks.sampling import Sampler, sampled_cross_entropy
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
    sampler: Sampler | None = None
    """For a sampled softmax in training. Scores always come from the whole vocabulary."""

    def batch(self, step: int, rows: np.ndarray) -> Batch:
        return self.source.batch((step - self.first_step) * self.rows + rows)

    def measure(self, network: Network, batch: Batch, randomness: Randomness | None) -> Measures:
        noise = None if randomness is None else Noise.for_step(*randomness)
        hidden = network.for_heads(
            batch.inputs, {h: each.positions for h, each in batch.targets.items()}, noise
        )
        measures = {}
        for name, (_, labels, _) in batch.targets.items():
            head, x = network.heads[name], hidden[name]
            if isinstance(head, TokenHead) and self.sampler and randomness:
                (sample, log_expected), flat = self.sampler.draw(*randomness[:2]), jnp.ravel(labels)
                own, others = head.among(x, network.encoder, flat, sample)
                loss = sampled_cross_entropy(own, others - log_expected, sample == flat[:, None])
                measures[name] = {"loss": loss.reshape(x.shape[:2])}
            else:
                logits = head(x, network.encoder, None)
                measures[name] = {
                    "loss": cross_entropy(logits, labels),
                    "accuracy": is_likeliest(logits, labels),
                }
        return measures
