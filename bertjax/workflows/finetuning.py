"""finetune: a model and labelled examples to a run."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from etils.epath import Path

from bertjax import inference
from bertjax.bert import Bert, load
from bertjax.config.defaults import finetune_optimizer, finetuning_intervals
from bertjax.config.keywords import Stated, takes
from bertjax.config.merit import lower_is_better
from bertjax.config.recipes import FinetuneRecipe
from bertjax.config.settings import FinetuneSettings
from bertjax.data.finetuning.batching import Epochs
from bertjax.data.finetuning.examples import fingerprint
from bertjax.errors import require
from bertjax.messages import log
from bertjax.model.activations import remembered
from bertjax.model.embedder import Embedder
from bertjax.model.families.catalog import family_of
from bertjax.model.network import abstract_network, inherited
from bertjax.model.sizing import step_work
from bertjax.storage import resuming, runs
from bertjax.system import hosts, runtime
from bertjax.system.files import PathLike, as_path
from bertjax.tasks.catalog import get_task, task_for
from bertjax.tasks.job import Finetuning
from bertjax.tasks.search.embed import Embed
from bertjax.tasks.search.imitation import Imitation
from bertjax.tasks.search.rerank import Rerank
from bertjax.training.fit import Run, Stage
from bertjax.training.shared_work import SharedWork
from bertjax.training.sparse import UsedRows
from bertjax.weights import weights_of, with_weights
from bertjax.workflows.courses import Course, head_course
from bertjax.workflows.devices import announce, arrange, trainer_for
from bertjax.workflows.embedders import embedder_course
from bertjax.workflows.labelled_data import Examples, read_examples, task_from_settings
from bertjax.workflows.rerankers import pairs_to_rerank, require_mining
from bertjax.workflows.starts import at_depth, initial_weights, weights_fingerprint
from bertjax.workflows.teachers import marks_of, task_teacher


@dataclass(frozen=True)
class _Finetune(FinetuneSettings):
    model: PathLike | Bert
    """A run folder, a Hugging Face folder, a Hub name, or a model that is loaded."""
    _: KW_ONLY
    task: str
    """classify, multilabel, regress, choice, squad, ner, embed, rerank, one of GLUE's, or your own."""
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
    embedder: PathLike | Bert | None = None
    """For rerank on plain pairs: the model that mines wrong passages. Default: BM25 does."""


@takes(_Finetune)
def finetune(call: _Finetune, stated: Stated) -> Bert:
    """Fine-tune a model, or resume the run that is in `out`. Returns the best epoch's model."""
    require(
        call.teacher is not None or call.unlabelled is None, "--unlabelled needs a --teacher to label it."
    )
    require(call.embedder is None or call.task == "rerank", "--embedder is only for the task rerank.")
    data, folder = (call.train, call.dev), as_path(call.out)
    helpers = call.teacher, call.unlabelled, call.embedder
    return run_finetuning(call.model, call.task, *data, folder, stated, SharedWork(), *helpers)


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
    embedder: PathLike | Bert | None = None,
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
        if task_name == "embed" and teacher is not None:
            task = Imitation(task.config, task.tokenizer)
        examples = hosts.together(lambda: read_examples(task, train, dev, settings, learnt=bool(stored)))
        taught = hosts.together(lambda: task_teacher(teacher, unlabelled, examples, settings))
        miner = None if embedder is None else hosts.together(lambda: load(embedder))
        marks: dict[str, Any] = {
            "start": origin,
            "train": fingerprint(examples.training),
            "dev": fingerprint(examples.dev),
        }
        marks |= marks_of(taught) | {"miner": miner and weights_fingerprint(miner)}
        if stored:
            runs.require_same(folder, marks)
        start = at_depth(start, settings.layers)
        if isinstance(task, Embed):
            course = hosts.together(lambda: embedder_course(start, examples, taught, settings, recipe))
        else:
            judged = hosts.together(lambda: _judged(examples, miner, settings.negatives))
            course = head_course(start, judged, taught, settings, recipe, shared)
        tuned = _train(start, course, marks, settings, folder, recipe, shared)
    counts = {"train_examples": len(examples.training), "dev_examples": len(examples.dev)}
    tuned.summary = counts | {"left_out_examples": examples.overlapping} | tuned.summary
    return tuned


def _judged(examples: Examples, miner: Bert | None, negatives: int) -> Examples:
    """With wrong passages among them, if they are for a reranker."""
    task, training, dev, _ = examples
    if not isinstance(task, Rerank):
        return examples
    require_mining(miner, training, dev)
    return examples._replace(
        training=pairs_to_rerank(training, miner, task.tokenizer, negatives),
        dev=pairs_to_rerank(dev, miner, task.tokenizer),
    )


def _train(
    start: Bert,
    course: Course,
    marks: dict[str, Any],
    settings: FinetuneSettings,
    folder: Path,
    recipe: FinetuneRecipe | None,
    shared: SharedWork,
) -> Bert:
    """`recipe` is that of a run which is resumed. By its `marks` it knows its data and models."""
    task, shape, heads, kept, units, held, matches = course
    activation, members = start.network.encoder.activation, matches.members if matches else None
    epochs = Epochs(units, settings.batch_size, settings.epochs, settings.seed, shape.width, members)
    if not recipe:
        shape = replace(shape, activation=remembered(activation))
        optimizer = finetune_optimizer(settings, shape, epochs.per_epoch * settings.epochs)
        recipe = FinetuneRecipe(
            shape, task.config, optimizer, settings.batch_size, settings.epochs, settings.seed
        )
    rows, length, slots = epochs.shape
    job = Finetuning(task, units, epochs, rows, matches)
    embedder = task.embedder if isinstance(task, Embed) else None
    work = step_work(shape, rows, length, read=length if embedder else slots)
    execution = arrange(replace(work, whole_batch=job.whole_batch), settings, shared)
    network = abstract_network(shape, heads, activation=activation)
    if embedder:
        marks["embedder"] = embedder.settings()
    if job.own:
        marks["first_loss"] = job.sample_losses(network)
    runs.open_run(folder, recipe, network, task.tokenizer, start.longest, settings, **marks)

    announce(Bert(network, task.tokenizer), execution)
    _announce(recipe)
    known = kept or inherited(network, weights_of(start.network))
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
        scored_on=marks["dev"],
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
    tuned.embedder = Embedder.of(embedder.settings(), weights) if embedder else None
    tuned.summary = {"best_epoch": best} | result
    return tuned


def _announce(recipe: FinetuneRecipe) -> None:
    optimizer = recipe.optimizer
    log.info(
        f"Training: {recipe.task.name}, {recipe.epochs} x {optimizer.steps // recipe.epochs:,} steps of "
        f"{recipe.batch_size} examples, peak rate {optimizer.lr:g} after {optimizer.warmup_steps:,} steps."
    )
    if optimizer.steps < 100:
        log.info("So few steps may teach it little. With little data, raise --epochs or lower --batch-size.")
