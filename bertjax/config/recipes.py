"""All that decides a run's mathematics, with no default left open."""

from dataclasses import dataclass, replace

from bertjax.config.schema import HeadStart, ModelConfig, OptimizerConfig, RowConfig, TaskConfig


@dataclass(frozen=True)
class Phase:
    """Steps whose batches have one shape."""

    steps: range
    rows: RowConfig
    batch_size: int
    candidates: int = 0
    """Tokens in the sampled softmax, if there is one."""


@dataclass(frozen=True)
class Recipe:
    """All the settings that decide a pretraining run's mathematics, with no default left open."""

    model: ModelConfig
    rows: RowConfig
    optimizer: OptimizerConfig
    batch_size: int
    head_start: HeadStart | None
    candidates: int
    phase2_seq_len: int | None = None
    phase2_steps: int | None = None
    phase2_batch_size: int | None = None

    @property
    def phases(self) -> list[Phase]:
        steps = range(self.optimizer.steps)
        if not (self.phase2_seq_len and self.phase2_steps and self.phase2_batch_size):
            return [Phase(steps, self.rows, self.batch_size, self.candidates)]
        longer = replace(self.rows, seq_len=self.phase2_seq_len)
        return [
            Phase(steps[: -self.phase2_steps], self.rows, self.batch_size, self.candidates),
            Phase(steps[-self.phase2_steps :], longer, self.phase2_batch_size, self.candidates),
        ]


@dataclass(frozen=True)
class FinetuneRecipe:
    """The same for a fine-tuning run."""

    model: ModelConfig
    task: TaskConfig
    optimizer: OptimizerConfig
    batch_size: int
    epochs: int
    seed: int
