"""The tasks by name."""

from collections.abc import Sequence
from dataclasses import replace

from bertjax.config.schema import TaskConfig
from bertjax.config.validation import Settings, as_flags
from bertjax.data.finetuning.examples import Example
from bertjax.errors import require
from bertjax.tasks.base import LabelledTask
from bertjax.tasks.choice import Choice
from bertjax.tasks.multilabel import Multilabel
from bertjax.tasks.search.embed import Embed
from bertjax.tasks.search.rerank import Rerank
from bertjax.tasks.sequence import Classification, Regression
from bertjax.tasks.span import Span
from bertjax.tasks.tagging import Tagging
from bertjax.tokenization.tokenizer import Tokenizer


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

        def positive(self, labels: Sequence[str], examples: list[Example]) -> str:
            return labels[1]

    return Glue


class _Stsb(Regression):
    metrics = "pearson", "spearman"


TASKS: dict[str, type[LabelledTask]] = {
    "classify": Classification,
    "multilabel": Multilabel,
    "regress": Regression,
    "choice": Choice,
    "squad": Span,
    "ner": Tagging,
    "embed": Embed,
    "rerank": Rerank,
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
_WITH_HEADS = "classify", "multilabel", "regress", "choice", "squad", "ner", "rerank"
_ONLY_FOR = {  # Settings, and the kinds of task that use them.
    "stride": ("squad", "ner"),
    "pair_column": ("classify", "multilabel", "regress", "choice", "squad", "embed", "rerank"),
    "choice_columns": ("choice",),
    "tags": ("ner",),
    "negatives": ("rerank",),
    **dict.fromkeys(("matryoshka", "dimensions", "query_prompt", "passage_prompt"), ("embed",)),
    "bilstm": _WITH_HEADS,
    "features": _WITH_HEADS,
    "abstain": ("squad",),
    "all_scores": ("classify", "multilabel", "choice"),
}
_registered: dict[str, type[LabelledTask]] = {}


def register_task(name: str, task: type[LabelledTask]) -> None:
    """Make the class `task` usable by `name`. A name such as classify:mine exports as that kind."""
    require(name not in TASKS, f"{name} is a built-in task. Choose another name.")
    parent = TASKS.get(name.partition(":")[0], LabelledTask)
    require(
        isinstance(task, type) and issubclass(task, parent),
        f"{name} must be a subclass of {parent.__name__}.",
    )
    _registered[name] = task


def get_task(name: str) -> type[LabelledTask]:
    """The class of the built-in or registered task with that `name`, to subclass."""
    known = TASKS | _registered
    require(
        name in list(known),
        f"task must be one of {', '.join(known)}, not {name!r}. For your own, call "
        "bertjax.register_task, or name its module with --import.",
    )
    return known[name]


def require_used(config: TaskConfig, settings: Settings, *unused: str) -> None:
    """Refuses those of the settings that would do nothing. A user's own task may use any."""
    idle = [name for name, kinds in _ONLY_FOR.items() if config.name in TASKS and config.kind not in kinds]
    stated = settings.changed(*idle, *unused)
    require(
        not stated, f"{as_flags(stated)} would do nothing here, for the task {config.name}. Leave it out."
    )


def task_for(config: TaskConfig, tokenizer: Tokenizer, **changes: object) -> LabelledTask:
    return get_task(config.name)(replace(config, **changes), tokenizer)  # type: ignore[arg-type]
