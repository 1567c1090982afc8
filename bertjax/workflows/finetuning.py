"""finetune: a model and labelled examples to a run."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from etils.epath import Path

from bertjax import inference
from bertjax.bert import Bert, load
from bertjax.config.defaults import finetune_model, finetune_optimizer, finetuning_intervals
from bertjax.config.keywords import Stated, takes
from bertjax.config.merit import lower_is_better
from bertjax.config.recipes import FinetuneRecipe
from bertjax.config.schema import ModelConfig, TaskConfig
from bertjax.config.settings import FinetuneSettings
from bertjax.data.finetuning.batching import Epochs
from bertjax.data.finetuning.examples import Example, chunks, fingerprint
from bertjax.data.finetuning.units import Unit
from bertjax.errors import require
from bertjax.messages import log
from bertjax.model.activations import remembered
from bertjax.model.families.catalog import family_of
from bertjax.model.network import abstract_network, inherited
from bertjax.model.sizing import step_work
from bertjax.storage import resuming, runs
from bertjax.system import hosts, runtime
from bertjax.system.files import PathLike, as_path
from bertjax.tasks.base import LabelledTask
from bertjax.tasks.catalog import get_task, task_for
from bertjax.tasks.job import Finetuning
from bertjax.training.fit import Run, Stage
from bertjax.training.shared_work import SharedWork
from bertjax.training.sparse import UsedRows
from bertjax.weights import weights_of, with_weights
from bertjax.workflows.devices import announce, arrange, trainer_for
from bertjax.workflows.kept_heads import kept_head
from bertjax.workflows.labelled_data import Examples, read_examples, task_from_settings
from bertjax.workflows.starts import at_depth, initial_weights, weights_fingerprint
from bertjax.workflows.teachers import TaskTeacher, marks_of, task_teacher


@dataclass(frozen=True)
class _Finetune(FinetuneSettings):
    model: PathLike | Bert
    """A run folder, a Hugging Face folder, a Hub name, or a model that is loaded."""
    _: KW_ONLY
    task: str
    """classify, multilabel, regress, choice, squad, ner, a GLUE task such as sst2, or a registered one."""
    train: Any
    """Files, a list of dicts, a data frame or a Hugging Face dataset."""
    dev: Any = None
    """Examples that choose the best epoch. Default: a tenth of `train` is held out."""
    out: PathLike
    """The run's folder."""
    teacher: PathLike | Bert | None = None
    """A model that is fine-tuned for the task. Its answers are learnt beside the labels."""
    unlabelled: Any = None
    """More texts for the teacher to answer, as `predict` takes them."""


@takes(_Finetune)
def finetune(call: _Finetune, stated: Stated) -> Bert:
    """Fine-tune a model, or resume the run that is in `out`. Returns the best epoch's model."""
    require(
        call.teacher is not None or call.unlabelled is None, "--unlabelled needs a --teacher to label it."
    )
    data, folder = (call.train, call.dev), as_path(call.out)
    return run_finetuning(
        call.model, call.task, *data, folder, stated, SharedWork(), call.teacher, call.unlabelled
    )


def run_finetuning(
    model: PathLike | Bert,
    task_name: str,
    train: Any,
    dev: Any,
    folder: Path,
    stated: Stated,
    shared: SharedWork,
    teacher: PathLike | Bert | None = None,
    unlabelled: Any = None,
) -> Bert:
    stated = resuming.stated_in(stated)
    get_task(task_name)  # So that a mistake shows before a model is fetched.
    runtime.set_up()
    hosts.connect(stated)
    with runs.claimed(folder):
        stored = runs.resumed(folder, runs.FINETUNING, FinetuneSettings, stated)
        settings = resuming.settings_of(stored, FinetuneSettings, stated)
        start = hosts.together(lambda: load(model))
        origin = weights_fingerprint(start)
        if stored:
            runs.require_same(folder, {"task": {"name": task_name}, "start": origin})
            recipe = resuming.recipe_of(stored, FinetuneRecipe)
            task = task_for(recipe.task, hosts.together(lambda: runs.tokenizer_of(folder, stored)))
        else:
            recipe, task = None, task_from_settings(task_name, start.tokenizer, start.config, settings)
        examples = hosts.together(lambda: read_examples(task, train, dev, settings, learnt=bool(stored)))
        taught = hosts.together(lambda: task_teacher(teacher, unlabelled, examples, settings))
        if stored:
            runs.require_same(folder, marks_of(taught))
        return _train(
            at_depth(start, settings.layers), origin, examples, taught, settings, folder, recipe, shared
        )


def _train(
    start: Bert,
    origin: str,
    examples: Examples,
    teacher: TaskTeacher | None,
    settings: FinetuneSettings,
    folder: Path,
    recipe: FinetuneRecipe | None,
    shared: SharedWork,
) -> Bert:
    """`recipe` is that of a run which is resumed."""
    task, training, held, overlapping = examples
    activation = start.network.encoder.activation
    pooled = task.head == "sequence" and not family_of(start.config).tasks_share_transform
    shape = recipe.model if recipe else finetune_model(settings, start.config, pooled)
    kept = kept_head(task.config, shape, start, training)
    if not recipe:
        task = task_for(_at_own_length(kept.task, start, settings), task.tokenizer) if kept else task
        shape = replace(shape, outputs=task.outputs, activation=remembered(activation))

    data = {"train": fingerprint(training), "dev": fingerprint(held)}
    units = shared.once((task, data["train"]), lambda: _units(task, shape, training))
    if teacher:
        units = units + hosts.together(lambda: teacher.units(task, shape, training, settings))
    epochs = Epochs(units, settings.batch_size, settings.epochs, settings.seed, shape.width)
    if not recipe:
        optimizer = finetune_optimizer(settings, shape, epochs.per_epoch * settings.epochs)
        recipe = FinetuneRecipe(
            shape, task.config, optimizer, settings.batch_size, settings.epochs, settings.seed
        )
    rows, length, slots = epochs.shape
    execution = arrange(step_work(shape, rows, length, read=slots), settings, shared)
    network = abstract_network(shape, [task.head], activation=activation)
    job = Finetuning(task, units, epochs, rows)
    marks: dict[str, Any] = {"start": origin} | data | marks_of(teacher)
    if job.own:
        marks["first_loss"] = job.sample_losses(network)
    runs.open_run(folder, recipe, network, task.tokenizer, start.longest, settings, **marks)

    announce(Bert(network, task.tokenizer), execution)
    _announce(recipe)
    known = kept.weights if kept else inherited(network, weights_of(start.network))
    # In float32, like `evaluate` and `predict`, so that all three agree.
    predictor = shared.once((shape, task), lambda: inference.Predictor(network, task, "float32", None))
    trainer = trainer_for(execution, job, network, shared, task)
    stage = Stage(
        trainer,
        range(recipe.optimizer.steps),
        lambda weights, _: predictor.score(held, trainer.layout.collect(weights)),
        None if shape.features else execution.mfu_per_token,
    )
    tokens, table = job.tokens, family_of(shape).token_table
    run = Run(
        folder,
        [stage],
        recipe.optimizer,
        settings.seed,
        finetuning_intervals(settings, epochs.per_epoch),
        task.ranked_by,
        used=None if tokens is None else UsedRows(table, known[table], tokens, recipe.optimizer),
        scored_on=data["dev"],
        scores_start=kept is not None,
    )
    weights, result = run.fit(lambda: initial_weights(network, settings.seed, known))
    if best := result["step"] // epochs.per_epoch:
        end = "lowest" if lower_is_better(task.ranked_by) else "highest"
        log.info(f"Kept epoch {best} of {settings.epochs}, which has the {end} dev {task.ranked_by}.")
    else:
        log.warning("no epoch beat the starting model's dev %s, so that model is kept.", task.ranked_by)
    longest = max(start.longest, task.config.max_len)
    tuned = Bert(with_weights(network, weights), task.tokenizer, task.config, trained_len=longest)
    counts = {"train_examples": len(training), "dev_examples": len(held), "left_out_examples": overlapping}
    tuned.summary = counts | {"best_epoch": best} | result
    return tuned


def _at_own_length(task: TaskConfig, start: Bert, settings: FinetuneSettings) -> TaskConfig:
    """By default a model that keeps its head reads no less of a text than it did."""
    assert start.task
    return task if settings.max_len else replace(task, max_len=max(task.max_len, start.task.max_len))


def _announce(recipe: FinetuneRecipe) -> None:
    optimizer = recipe.optimizer
    log.info(
        f"Training: {recipe.task.name}, {recipe.epochs} x {optimizer.steps // recipe.epochs:,} steps of "
        f"{recipe.batch_size} examples, peak rate {optimizer.lr:g} after {optimizer.warmup_steps:,} steps."
    )
    if optimizer.steps < 100:
        log.info("So few steps may teach it little. With little data, raise --epochs or lower --batch-size.")


def _units(task: LabelledTask, model: ModelConfig, examples: list[Example]) -> list[Unit]:
    units, cut = [], 0
    for chunk in chunks(examples, 2**20):
        for encoded in inference.encode(task, model, chunk, training=True):
            units += encoded.units
            cut += encoded.cut
    inference.report_cuts(cut, len(examples), task)
    return units
