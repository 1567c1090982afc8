"""finetune: a model and labelled examples to a run."""

from dataclasses import replace
from typing import Any

from etils.epath import Path

from bertjax import cost, hosts, inference, runs, runtime
from bertjax.bert import Bert, load
from bertjax.config import ModelConfig, TaskConfig
from bertjax.data import tfds
from bertjax.data.batching import Epochs
from bertjax.data.examples import Example, chunks, fingerprint, hold_out
from bertjax.data.labels import Numbering
from bertjax.data.units import Unit
from bertjax.files import PathLike, as_path
from bertjax.messages import log
from bertjax.model.heads import abstract_network
from bertjax.presets import FinetuneRecipe, finetune_cadence, finetune_model, finetune_optimizer
from bertjax.reuse import reused
from bertjax.settings import FinetuneSettings
from bertjax.tasks.base import LabelledTask
from bertjax.tasks.catalog import get_task, task_for
from bertjax.tasks.finetuning import Finetuning
from bertjax.tokenizer import Tokenizer
from bertjax.training.fit import Run, Stage
from bertjax.training.sparse import UsedRows
from bertjax.weights import weights_of, with_weights
from bertjax.workflows.devices import announce, arrange, trainer_for
from bertjax.workflows.starts import initial_weights, weights_fingerprint

_TOKENS = "encoder.embeddings.tokens"


def finetune(
    model: PathLike | Bert, *, task: str, train: Any, dev: Any = None, out: PathLike, **settings: Any
) -> Bert:
    """Fine-tune in the folder `out`, or resume the run that is there. Returns the best epoch's model.

    `train` and `dev` are files, or lists of dicts, data frames or Hugging Face datasets. Without `dev`, a
    tenth of `train` is held out. `settings` are the fields of `FinetuneSettings`.
    """
    chosen, folder = FinetuneSettings.given(settings), as_path(out)
    get_task(task)  # So that a mistake shows before a model is fetched.
    runtime.set_up()
    hosts.connect(chosen)
    with runs.claimed(folder):
        start = hosts.together(lambda: load(model))
        job = task_from_settings(task, start.tokenizer, start.config, chosen)
        examples = hosts.together(lambda: read_examples(job, train, dev, chosen))
        return _train(start, *examples, chosen, folder)


def _train(
    start: Bert,
    job: LabelledTask,
    training: list[Example],
    held: list[Example],
    chosen: FinetuneSettings,
    folder: Path,
) -> Bert:
    shape = finetune_model(chosen, start.config, pooled=job.head == "sequence")
    kept = _with_same_head(job, shape, start)
    job = kept or job
    job.check(training + held)
    shape = replace(shape, outputs=job.outputs)

    data = {"train": fingerprint(training), "dev": fingerprint(held)}
    units = reused((job, data["train"]), lambda: _units(job, start, training))
    epochs = Epochs(units, chosen.batch_size, chosen.epochs, chosen.seed, shape.width)
    optimizer = finetune_optimizer(chosen, shape, epochs.per_epoch * chosen.epochs)
    rows, length, slots = epochs.shape
    way = arrange(cost.Work(shape, rows, length, predicted=0, read=slots), chosen)
    recipe = FinetuneRecipe(shape, job.config, optimizer, chosen.batch_size, chosen.epochs, chosen.seed)
    activation = start.network.encoder.activation
    network = abstract_network(shape, [job.head], activation=activation)
    batches = Finetuning(job, units, epochs)
    marks: dict[str, Any] = {"start": weights_fingerprint(start)} | data
    if batches.own:
        marks["first_loss"] = batches.sample_losses(network)
    runs.open_run(folder, recipe, (job.head,), start.tokenizer, start.longest, **marks)

    announce(Bert(network, start.tokenizer), way)
    _announce(recipe)
    known = {
        name: each for name, each in weights_of(start.network).items() if kept or name.startswith("encoder.")
    }
    # In float32, like `evaluate` and `predict`, so that all three agree.
    predictor = reused((shape, job), lambda: inference.Predictor(network, job, "float32", None))
    trainer = trainer_for(way, batches, (job.head,), job, activation=activation)
    stage = Stage(
        trainer,
        range(optimizer.steps),
        lambda weights, _: predictor.score(held, trainer.layout.collect(weights)),
        None if shape.features else way.mfu_per_token,
    )
    used = None if batches.tokens is None else UsedRows(_TOKENS, known[_TOKENS], batches.tokens, optimizer)
    cadence = finetune_cadence(chosen, epochs.per_epoch)
    run = Run(
        folder, [stage], optimizer, chosen.seed, cadence, job.metrics[0], used=used, scored_on=data["dev"]
    )
    weights, result = run.fit(lambda: initial_weights(network, chosen.seed, known))
    best = result["step"] // epochs.per_epoch
    log.info("Kept epoch %d of %d, which has the best dev %s.", best, chosen.epochs, job.metrics[0])
    longest = max(start.longest, job.config.max_len)
    tuned = Bert(with_weights(network, weights), start.tokenizer, job.config, trained_len=longest)
    tuned.summary = {"train_examples": len(training), "dev_examples": len(held), "best_epoch": best} | result
    return tuned


def _announce(recipe: FinetuneRecipe) -> None:
    optimizer = recipe.optimizer
    log.info(
        f"Training: {recipe.task.name}, {recipe.epochs} x {optimizer.steps // recipe.epochs:,} steps of "
        f"{recipe.batch_size} examples, peak rate {optimizer.lr:g} after {optimizer.warmup_steps:,} steps."
    )
    if optimizer.steps < 100:
        log.info("So few steps may teach it little. With little data, raise --epochs or lower --batch-size.")


def task_from_settings(
    name: str, tokenizer: Tokenizer, model: ModelConfig, chosen: FinetuneSettings
) -> LabelledTask:
    """The task as far as the settings decide it."""
    named = (chosen.text_column or "", chosen.pair_column) if chosen.pair_column else (chosen.text_column,)
    config = TaskConfig(
        name,
        chosen.max_len or min(get_task(name).max_len, model.max_positions),
        chosen.stride,
        text_columns=tuple(each for each in named if each is not None),
        label_column=chosen.label_column,
        choice_columns=chosen.choice_columns,
    )
    return task_for(config, tokenizer)


def read_examples(
    task: LabelledTask, train: Any, dev: Any, chosen: FinetuneSettings
) -> tuple[LabelledTask, list[Example], list[Example]]:
    """The task with its labels, and its training and dev examples."""
    training = task.read_labelled(train, chosen)
    task = task_for(task.learn(training), task.tokenizer)
    if dev is None:
        training, held = hold_out(training, task.subject, task.needs)
    else:
        held = task.read_labelled(tfds.held_out(dev), chosen)
        seen = {each.texts for each in training}
        leaked = sum(each.texts in seen for each in held)
        if leaked > 0.05 * len(held):
            log.warning(f"{leaked:,} of the {len(held):,} dev examples are also training examples.")
    labels, other = task.config.labels, "held-out" if dev is None else "dev"
    named = f" Labels: {', '.join(labels[:20])}{', ...' * (len(labels) > 20)}." if labels else ""
    log.info(f"Data: {len(training):,} training and {len(held):,} {other} examples.{named}")
    if len(labels) == 2 and "f1" in task.metrics:
        log.info('f1 is that of "%s".', labels[1])
    log.info("The first: %s", " | ".join(repr(each[:60]) for each in training[0].texts[:3]))
    return task, training, held


def _with_same_head(task: LabelledTask, shape: ModelConfig, start: Bert) -> LabelledTask | None:
    """The task in the terms of the head that `start` has, if that head does the same job."""
    old, new = start.task, task.config
    same_inputs = (shape.bilstm, shape.features) == (start.config.bilstm, start.config.features)
    if old is None or old.kind != new.kind or old.multi_label or not same_inputs:
        return None
    if old.kind == "regress":
        # Only if the values are of the sort that it gives already.
        similar = abs(old.shift - new.shift) < 2 * old.scale and 0.2 < new.scale / old.scale < 5
        return task_for(new, task.tokenizer, shift=old.shift, scale=old.scale) if similar else None
    numbering = Numbering(old.labels)
    by_number = {numbering.get(each): each for each in new.labels}
    if by_number.keys() != set(range(len(old.labels))):
        return None
    return task_for(new, task.tokenizer, labels=tuple(by_number[n] for n in range(len(old.labels))))


def _units(task: LabelledTask, start: Bert, examples: list[Example]) -> list[Unit]:
    units, cut = [], 0
    for chunk in chunks(examples, 2**20):
        for encoded in inference.encode(task, start.config, chunk, training=True):
            units += encoded.units
            cut += encoded.cut
    inference.report_cuts(cut, len(examples), task)
    return units
