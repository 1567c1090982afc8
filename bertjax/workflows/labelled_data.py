"""A task's training and dev examples, read and kept apart."""

from dataclasses import replace
from typing import Any, NamedTuple

from bertjax.config.schema import ModelConfig, TaskConfig
from bertjax.config.settings import FinetuneSettings
from bertjax.data.finetuning.dev_split import hold_out, without_dev
from bertjax.data.finetuning.examples import Example
from bertjax.data.sources import tfds
from bertjax.errors import require
from bertjax.messages import first_few, log
from bertjax.tasks.base import LabelledTask
from bertjax.tasks.catalog import get_task, require_used, task_for
from bertjax.tokenization.coverage import require_readable
from bertjax.tokenization.tokenizer import Tokenizer


class Examples(NamedTuple):
    task: LabelledTask
    """With its labels."""
    training: list[Example]
    dev: list[Example]
    overlapping: int
    """How many training examples were left out for being dev examples too."""


def task_from_settings(
    name: str, tokenizer: Tokenizer, model: ModelConfig, settings: FinetuneSettings
) -> LabelledTask:
    """The task as far as the settings decide it."""
    named = (
        (settings.text_column or "", settings.pair_column)
        if settings.pair_column
        else (settings.text_column,)
    )
    _require_metric(settings.metric, get_task(name).metrics, name)
    config = TaskConfig(
        name,
        settings.max_len or min(get_task(name).max_len, model.max_positions),
        settings.stride,
        matryoshka=tuple(settings.matryoshka),
        text_columns=tuple(name for name in named if name is not None),
        label_column=settings.label_column,
        choice_columns=tuple(settings.choice_columns),
        tags=tuple(settings.tags),
    )
    require_used(config, settings)
    return task_for(config, tokenizer)


def read_examples(
    task: LabelledTask, train: Any, dev: Any, settings: FinetuneSettings, learnt: bool = False
) -> Examples:
    """A resumed run's task has `learnt` its labels already."""
    found = task.read_labelled(train, settings)
    training, tokenizer = found.examples, task.tokenizer
    if not learnt:
        _require_readable("the training data", training, tokenizer)
        task = replace(task, config=replace(task.learn(training), seen_columns=tuple(sorted(found.columns))))
    limit = compared_length(task)
    if dev is None:
        subjects = list(map(task.subject, training))
        training, held = hold_out(
            training, subjects, task.needs, None if settings.keep_overlap else tokenizer, limit
        )
        overlapping = 0
    else:
        held = task.read_labelled(tfds.held_out(dev), settings).examples
        if not learnt:
            _require_readable("the dev data", held, tokenizer)
        training = training if settings.keep_overlap else without_dev(training, held, tokenizer, limit)
        overlapping = len(found.examples) - len(training)
    read = f"{overlapping:,} of the {len(found.examples):,} training examples"
    require(training, f"{read} have the tokens of a dev example, so none is left. --dev must be other text.")
    if overlapping:
        log.info(f"Left out {read}, which have the tokens of a dev example.")
    task = task if learnt else _with_metric(task, held, settings.metric)
    _announce(task, training, held, "held-out" if dev is None else "dev")
    return Examples(task, training, held, overlapping)


def _with_metric(task: LabelledTask, dev: list[Example], stated: str | None) -> LabelledTask:
    metrics = task.metrics_for(dev)
    _require_metric(stated, metrics, "this dev data")
    return replace(task, config=replace(task.config, metric=stated or metrics[0]))


def _require_metric(stated: str | None, metrics: tuple[str, ...], subject: str) -> None:
    require(
        stated in (None, *metrics),
        f"metric must be one of {', '.join(metrics)} for {subject}, not {stated!r}.",
    )


def compared_length(task: LabelledTask) -> int | None:
    """What is cut off cannot tell two examples apart. Only single texts are cut at a fixed length."""
    cut = not task.every_token and task.config.pair is False
    return task.config.max_len - task.tokenizer.frame.size(pair=False) if cut else None


def _require_readable(name: str, examples: list[Example], tokenizer: Tokenizer) -> None:
    """First and second texts apart, so that English questions do not hide passages in another script."""
    for part in slice(1), slice(1, None):
        require_readable(name, [text for example in examples for text in example.texts[part]], tokenizer)


def _announce(task: LabelledTask, training: list[Example], dev: list[Example], kind: str) -> None:
    labels = task.config.labels
    named = f" Labels: {first_few(labels)}." if labels else ""
    log.info(f"Data: {len(training):,} training and {len(dev):,} {kind} examples.{named}")
    if task.config.positive and "f1" in task.metrics:
        log.info('f1 is that of "%s".', task.config.positive)
    log.info("The first: %s", " | ".join(repr(text[:60]) for text in training[0].texts[:3]))
