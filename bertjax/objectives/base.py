"""What every pretraining objective says: its targets, its head and its loss."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float

from bertjax.batch import Targets
from bertjax.config.schema import RowConfig
from bertjax.data.pretraining.rows import PackedRows, Packer
from bertjax.model.encoder import Encoder
from bertjax.model.heads import Hidden, LinearHead
from bertjax.model.ops.losses import cross_entropy, is_likeliest
from bertjax.objectives.sampled_softmax import Sample, sampled_cross_entropy


class Objective(ABC):
    """Something to predict in pretraining. docs/extending.md shows how to write one.

    bertjax builds it from the `packer` of its rows, which has their `tokenizer` and `config`.
    """

    weight: float = 1.0
    """Of its mean loss, in the sum of a run's."""
    outputs: ClassVar[int] = 1
    """Of its head, at each target."""
    head: ClassVar[str | None] = None
    """The name of a built-in head that it trains, in place of one of its own."""
    pairs: ClassVar[bool] = False
    """Whether it needs sequences of two texts."""
    pooled: ClassVar[bool] = False
    """Whether its head reads through the encoder's pooler."""
    causal: ClassVar[bool] = False
    """Whether a token may see only those before it."""
    whole_batch: ClassVar[bool] = True
    """Whether `loss` sees all the step's rows at once. Turn it off for speed if it treats each row alone."""

    def __init__(self, packer: Packer) -> None:
        self.tokenizer, self.config = packer.tokenizer, packer.config

    @abstractmethod
    def draw(self, rows: PackedRows) -> Targets:
        """In NumPy, with arrays of the same shapes at every call."""

    @classmethod
    def make_head(cls, encoder: Encoder, width: int, rngs: nnx.Rngs) -> nnx.Module:
        """A module from (hidden, encoder, noise) to [rows, slots, outputs]."""
        return LinearHead(cls.outputs, width, rngs)

    @abstractmethod
    def loss(self, logits: Array, targets: Targets) -> Float[Array, "rows slots"]:
        """One for each target, not their mean."""

    def scores(self, logits: Array, targets: Targets) -> dict[str, Array]:
        """Other numbers at each target, whose held-out means are reported."""
        return {}

    @classmethod
    def positions_read(cls, config: RowConfig) -> int:
        """About how many of a row's, for estimates of time and memory."""
        return config.seq_len

    def measure(
        self, head: Any, hidden: Hidden, encoder: Encoder, targets: Targets, sample: Sample | None
    ) -> dict[str, Array]:
        """On some of a step's rows. `sample` is of the vocabulary, if the run has a sampled softmax."""
        logits = head(hidden, encoder, None)
        return {"logits": logits} if self.whole_batch else self.judge(logits, targets)

    def judge(self, logits: Array, targets: Targets) -> dict[str, Array]:
        return {"loss": self.loss(logits, targets)} | self.scores(logits, targets)


class ClassObjective(Objective):
    """Each target is one of the head's classes."""

    whole_batch = False

    def loss(self, logits: Array, targets: Targets) -> Array:
        return cross_entropy(logits, targets.labels)

    def scores(self, logits: Array, targets: Targets) -> dict[str, Array]:
        return {"accuracy": is_likeliest(logits, targets.labels)}


class WordObjective(ClassObjective):
    """Each target is a token of the vocabulary."""

    head = "mlm"

    def measure(
        self, head: Any, hidden: Hidden, encoder: Encoder, targets: Targets, sample: Sample | None
    ) -> dict[str, Array]:
        if sample is None:
            return super().measure(head, hidden, encoder, targets, None)
        labels = jnp.ravel(targets.labels)
        own, others = head.among(hidden, encoder, labels, sample.tokens)
        loss = sampled_cross_entropy(own, others - sample.log_expected, sample.tokens == labels[:, None])
        return {"loss": loss.reshape(hidden.shape[:2])}
