"""What a fine-tuning run learns, made ready for the loop. This is the way for a task with a head."""

from dataclasses import replace
from typing import NamedTuple

from bertjax import inference
from bertjax.bert import Bert
from bertjax.config.defaults import finetune_model
from bertjax.config.recipes import FinetuneRecipe
from bertjax.config.schema import ModelConfig, TaskConfig
from bertjax.config.settings import FinetuneSettings
from bertjax.data.finetuning.examples import Example, chunks, fingerprint
from bertjax.data.finetuning.matches import Matches
from bertjax.data.finetuning.units import Unit
from bertjax.model.families.catalog import family_of
from bertjax.system import hosts
from bertjax.tasks.base import LabelledTask
from bertjax.tasks.catalog import task_for
from bertjax.training.shared_work import SharedWork
from bertjax.weights import Weights
from bertjax.workflows.kept_heads import kept_head
from bertjax.workflows.labelled_data import Examples
from bertjax.workflows.teachers import TaskTeacher


class Course(NamedTuple):
    task: LabelledTask
    shape: ModelConfig
    heads: list[str]
    kept: Weights | None
    """All the initial weights, if they do the task already."""
    units: list[Unit]
    dev: list[Example]
    matches: Matches | None = None


def head_course(
    start: Bert,
    examples: Examples,
    teacher: TaskTeacher | None,
    settings: FinetuneSettings,
    recipe: FinetuneRecipe | None,
    shared: SharedWork,
) -> Course:
    """`recipe` is that of a run which is resumed."""
    task, training, dev, _ = examples
    pooled = task.head == "sequence" and not family_of(start.config).tasks_share_transform
    shape = recipe.model if recipe else finetune_model(settings, start.config, pooled)
    kept = kept_head(task.config, shape, start, training)
    if not recipe:
        task = task_for(_at_own_length(kept.task, start, settings), task.tokenizer) if kept else task
        shape = replace(shape, outputs=task.outputs)
    units = shared.once((task, fingerprint(training)), lambda: units_of(task, shape, training))
    if teacher:
        units = units + hosts.together(lambda: teacher.units(task, shape, training, settings))
    return Course(task, shape, [task.head], kept.weights if kept else None, units, dev)


def _at_own_length(task: TaskConfig, start: Bert, settings: FinetuneSettings) -> TaskConfig:
    """By default a model that keeps its head reads no less of a text than it did."""
    assert start.task
    return task if settings.max_len else replace(task, max_len=max(task.max_len, start.task.max_len))


def units_of(task: LabelledTask, model: ModelConfig, examples: list[Example]) -> list[Unit]:
    units, cut = [], 0
    for chunk in chunks(examples, 2**20):
        for encoded in inference.encode(task, model, chunk, training=True):
            units += encoded.units
            cut += encoded.cut
    inference.report_cuts(cut, len(examples), task)
    return units
