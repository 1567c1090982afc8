"""What a run learns if its task is embed: to match pairs, or to give a teacher's vectors."""

from dataclasses import replace

import numpy as np

from bertjax.bert import Bert
from bertjax.config.defaults import finetune_model
from bertjax.config.recipes import FinetuneRecipe
from bertjax.config.settings import EmbedSettings, FinetuneSettings, InferenceSettings
from bertjax.data.finetuning.examples import Example
from bertjax.data.finetuning.matches import Matches
from bertjax.errors import require
from bertjax.messages import counted, log
from bertjax.model.embedder import PLAIN, Embedder, Projection
from bertjax.tasks.search.embed import Embed
from bertjax.tasks.search.imitation import is_pair
from bertjax.tasks.search.pairs import is_scored
from bertjax.weights import weights_of
from bertjax.workflows.courses import Course, units_of
from bertjax.workflows.labelled_data import Examples
from bertjax.workflows.teachers import TaskTeacher


def embedder_course(
    start: Bert,
    examples: Examples,
    teacher: TaskTeacher | None,
    settings: FinetuneSettings,
    recipe: FinetuneRecipe | None,
) -> Course:
    task, training, dev, _ = examples
    assert isinstance(task, Embed)
    if start.embedder and not (recipe or settings.max_len):
        task = replace(
            task, config=replace(task.config, max_len=start.search_task(InferenceSettings()).config.max_len)
        )
    own = replace(start.embedder or PLAIN, max_len=task.config.max_len, similarity="cosine")
    own.require_sound()
    own = _like_teacher(own, start, teacher.model, settings.seed) if teacher else own
    task = replace(task, embedder=own.with_prompts(settings.query_prompt, settings.passage_prompt))
    width = _width(replace(start, embedder=own))
    for cut in task.config.matryoshka:
        require(0 < cut < width, f"--matryoshka takes lengths below the vectors' {width}, not {cut}.")

    shape = recipe.model if recipe else finetune_model(settings, start.config, start.config.pooler)
    shape = replace(shape, outputs=0, projection_widths=own.projection_widths)
    heads, kept = ["embed"] if own.projections else [], weights_of(start.network) | own.weights()
    if teacher:
        texts, dev = _taught(task, teacher, training, dev, settings)
        return Course(task, shape, heads, kept, units_of(task, shape, texts), dev)
    matches = _matches(task, training, settings.batch_size)
    units = units_of(task, shape, [Example("", text) for text in matches.texts])
    return Course(task, shape, heads, kept, units, dev, matches)


def _matches(task: Embed, training: list[Example], batch_size: int) -> Matches:
    scores = list(map(task.share, training)) if is_scored(training[0]) else None
    passages = len({example.texts[1] for example in training})
    require(
        scores or min(batch_size, passages) > 1 or any(example.label for example in training),
        "a query learns from the other passages in its batch, and there would be none. Give more pairs, a "
        "larger --batch-size, or a column of negatives.",
    )
    limit = task.config.max_len - task.tokenizer.frame.size(pair=False)
    return Matches(list(map(task.prompted, training)), scores, task.tokenizer, limit)


def _width(model: Bert) -> int:
    return model.embedding_task(EmbedSettings()).width(model.config.width)


def _like_teacher(own: Embedder, start: Bert, teacher: Bert, seed: int) -> Embedder:
    """With the teacher's prompts and scaling, and with a new dense layer if their widths differ."""
    theirs = teacher.embedder or PLAIN
    own = replace(own, normalize=theirs.normalize, prompts=theirs.prompts, truncate=None)
    own = replace(own, default_prompt=theirs.default_prompt)
    inputs, outputs = _width(replace(start, embedder=own)), _width(teacher)
    if inputs == outputs:
        return own
    weight = np.random.default_rng(seed).standard_normal((outputs, inputs), np.float32) * outputs**-0.5
    return replace(
        own, projections=(*own.projections, Projection(weight, np.zeros(outputs, np.float32), None))
    )


def _taught(
    task: Embed, teacher: TaskTeacher, training: list[Example], dev: list[Example], settings: FinetuneSettings
) -> tuple[list[Example], list[Example]]:
    """The distinct training texts, and the dev examples. Texts have the teacher's vectors as their labels."""
    texts = task.to_predict(training + teacher.unlabelled)
    asked = texts + ([] if is_pair(dev[0]) else task.to_predict(dev))
    log.info("The teacher reads %s.", counted(len(asked), "text"))
    reading = InferenceSettings(precision=settings.precision)
    said = teacher.model.predictor(teacher.model.search_task(reading), reading).predict(asked)
    vectors: dict[tuple[str, ...], np.ndarray] = {
        text.texts: found["vector"] for text, found in zip(asked, said, strict=True)
    }
    if not is_pair(dev[0]):
        dev = [example._replace(label=vectors[task.prompted(example)[0]]) for example in dev]
    return [text._replace(label=vectors[text.texts]) for text in texts], dev
