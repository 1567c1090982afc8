"""finetune: a model and labelled examples to a run."""

from dataclasses import replace
from typing import Any

from etils.epath import Path

from bertjax import cost, hosts, inference, resuming, runs, runtime
from bertjax.bert import Bert, load
from bertjax.config import ModelConfig, TaskConfig
from bertjax.data.batching import Epochs
from bertjax.data.examples import Example, chunks, fingerprint
from bertjax.data.units import Unit
from bertjax.files import PathLike, as_path
from bertjax.messages import log
from bertjax.model.activations import remembered
from bertjax.model.heads import abstract_network
from bertjax.presets import FinetuneRecipe, finetune_cadence, finetune_model, finetune_optimizer
from bertjax.reuse import reused
from bertjax.settings import FinetuneSettings
from bertjax.tasks.base import LabelledTask
from bertjax.tasks.catalog import get_task, task_for
from bertjax.tasks.finetuning import Finetuning
from bertjax.training.fit import Run, Stage
from bertjax.training.sparse import UsedRows
from bertjax.weights import Weights, weights_of, with_weights
from bertjax.workflows.devices import announce, arrange, trainer_for
from bertjax.workflows.examples import Examples, read_examples, task_from_settings
from bertjax.workflows.kept_heads import kept_head
from bertjax.workflows.starts import initial_weights, weights_fingerprint

_TOKENS = "encoder.embeddings.tokens"


def finetune(
    model: PathLike | Bert, *, task: str, train: Any, dev: Any = None, out: PathLike, **settings: Any
) -> Bert:
    """Fine-tune in the folder `out`, or resume the run that is there. Returns the best epoch's model.

    `train` and `dev` are files, or lists of dicts, data frames or Hugging Face datasets. Without `dev`, a
    tenth of `train` is held out. `settings` are the fields of `FinetuneSettings`.
    """
    stated, folder = resuming.stated_in(settings, FinetuneSettings), as_path(out)
    get_task(task)  # So that a mistake shows before a model is fetched.
    runtime.set_up()
    hosts.connect(stated)
    with runs.claimed(folder):
        stored = runs.resumed(folder, runs.FINETUNING, FinetuneSettings, stated)
        chosen = resuming.settings_of(stored, FinetuneSettings, stated)
        start = hosts.together(lambda: load(model))
        origin = weights_fingerprint(start)
        if stored:
            runs.require_same(folder, {"task": {"name": task}, "start": origin})
            recipe = resuming.recipe_of(stored, FinetuneRecipe)
            job = task_for(recipe.task, hosts.together(lambda: runs.tokenizer_of(folder, stored)))
        else:
            recipe, job = None, task_from_settings(task, start.tokenizer, start.config, chosen)
        examples = hosts.together(lambda: read_examples(job, train, dev, chosen, learnt=bool(stored)))
        return _train(start, origin, examples, chosen, folder, recipe)


def _train(
    start: Bert,
    origin: str,
    examples: Examples,
    chosen: FinetuneSettings,
    folder: Path,
    recipe: FinetuneRecipe | None,
) -> Bert:
    """`recipe` is that of a run which is resumed."""
    job, training, held, overlapping = examples
    activation = start.network.encoder.activation
    shape = recipe.model if recipe else finetune_model(chosen, start.config, pooled=job.head == "sequence")
    kept = kept_head(job.config, shape, start)
    if not recipe:
        job = task_for(_at_own_length(kept.task, start, chosen), job.tokenizer) if kept else job
        shape = replace(shape, outputs=job.outputs, activation=remembered(activation))

    data = {"train": fingerprint(training), "dev": fingerprint(held)}
    units = reused((job, data["train"]), lambda: _units(job, shape, training))
    epochs = Epochs(units, chosen.batch_size, chosen.epochs, chosen.seed, shape.width)
    if not recipe:
        optimizer = finetune_optimizer(chosen, shape, epochs.per_epoch * chosen.epochs)
        recipe = FinetuneRecipe(shape, job.config, optimizer, chosen.batch_size, chosen.epochs, chosen.seed)
    rows, length, slots = epochs.shape
    way = arrange(cost.Work(shape, rows, length, predicted=0, read=slots), chosen)
    network = abstract_network(shape, [job.head], activation=activation)
    batches = Finetuning(job, units, epochs)
    marks: dict[str, Any] = {"start": origin} | data
    if batches.own:
        marks["first_loss"] = batches.sample_losses(network)
    runs.open_run(folder, recipe, network, job.tokenizer, start.longest, chosen, **marks)

    announce(Bert(network, job.tokenizer), way)
    _announce(recipe)
    known = kept.weights if kept else _encoder_weights(start)
    # In float32, like `evaluate` and `predict`, so that all three agree.
    predictor = reused((shape, job), lambda: inference.Predictor(network, job, "float32", None))
    trainer = trainer_for(way, batches, (job.head,), job, activation=activation)
    stage = Stage(
        trainer,
        range(recipe.optimizer.steps),
        lambda weights, _: predictor.score(held, trainer.layout.collect(weights)),
        None if shape.features else way.mfu_per_token,
    )
    tokens = batches.tokens
    run = Run(
        folder,
        [stage],
        recipe.optimizer,
        chosen.seed,
        finetune_cadence(chosen, epochs.per_epoch),
        job.ranked_by,
        used=None if tokens is None else UsedRows(_TOKENS, known[_TOKENS], tokens, recipe.optimizer),
        scored_on=data["dev"],
        scores_start=kept is not None,
    )
    weights, result = run.fit(lambda: initial_weights(network, chosen.seed, known))
    if best := result["step"] // epochs.per_epoch:
        log.info("Kept epoch %d of %d, which has the best dev %s.", best, chosen.epochs, job.ranked_by)
    else:
        log.warning("no epoch beat the starting model's dev %s, so that model is kept.", job.ranked_by)
    longest = max(start.longest, job.config.max_len)
    tuned = Bert(with_weights(network, weights), job.tokenizer, job.config, trained_len=longest)
    counts = {"train_examples": len(training), "dev_examples": len(held), "left_out_examples": overlapping}
    tuned.summary = counts | {"best_epoch": best} | result
    return tuned


def _at_own_length(task: TaskConfig, start: Bert, chosen: FinetuneSettings) -> TaskConfig:
    """By default a model that keeps its head reads no less of a text than it did."""
    assert start.task
    return task if chosen.max_len else replace(task, max_len=max(task.max_len, start.task.max_len))


def _encoder_weights(bert: Bert) -> Weights:
    return {name: each for name, each in weights_of(bert.network).items() if name.startswith("encoder.")}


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
