"""The tasks by name."""

from dataclasses import replace

from bertjax.config import TaskConfig
from bertjax.data.examples import Example
from bertjax.errors import require
from bertjax.tasks.base import LabelledTask
from bertjax.tasks.choice import Choice
from bertjax.tasks.sequence import Classification, Regression
from bertjax.tasks.span import Span
from bertjax.tasks.tagging import Tagging
from bertjax.tokenizer import Tokenizer


def _glue(official: str, *, pair: bool = True, classes: int = 2, header: str = "") -> type[LabelledTask]:
    """GLUE's own column names are all among the obvious ones."""

    class Glue(Classification):
        metrics, usual_header = tuple(official.split()), tuple(header.split())

        def learn(self, examples: list[Example]) -> TaskConfig:
            config = super().learn(examples)
            require(
                config.pair == pair and len(config.labels) <= classes,
                f"{config.name} has {'pairs of' if pair else 'single'} texts in {classes} classes, and this "
                "data does not. Use --task classify.",
            )
            return config

    return Glue


class _Stsb(Regression):
    metrics = "pearson", "spearman"


TASKS: dict[str, type[LabelledTask]] = {
    "classify": Classification,
    "regress": Regression,
    "choice": Choice,
    "squad": Span,
    "ner": Tagging,
    "cola": _glue("matthews accuracy", pair=False, header="source label mark sentence"),
    "sst2": _glue("accuracy", pair=False),
    "mrpc": _glue("accuracy f1"),
    "stsb": _Stsb,
    "qqp": _glue("accuracy f1"),
    "mnli": _glue("accuracy", classes=3),
    "qnli": _glue("accuracy"),
    "rte": _glue("accuracy"),
    "wnli": _glue("accuracy"),
}


def task_for(config: TaskConfig, tokenizer: Tokenizer, **changes: object) -> LabelledTask:
    return TASKS[config.name](replace(config, **changes), tokenizer)  # type: ignore[arg-type]
