"""pretrain: a corpus to a run."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import numpy as np
from etils.epath import Path

from bertjax.bert import Bert, load
from bertjax.config.defaults import held_out_sample, make_recipe, pretraining_intervals
from bertjax.config.keywords import Stated, takes
from bertjax.config.recipes import Phase, Recipe
from bertjax.config.settings import PlanSettings, PretrainSettings
from bertjax.config.validation import as_flags
from bertjax.data.corpus.prepared import Corpus
from bertjax.data.corpus.statistics import Statistics
from bertjax.data.sources.finding import Sources
from bertjax.errors import require
from bertjax.messages import log
from bertjax.model.activations import Activation, activation_name, get_activation, remembered
from bertjax.model.families.catalog import FAMILIES, family_of
from bertjax.model.head_start import with_head_start
from bertjax.model.network import Network, abstract_network
from bertjax.model.transplant import with_vocabulary
from bertjax.objectives.batches import Rows, held_out_rows
from bertjax.objectives.catalog import needs_of, objective_of, trained_in, works_of
from bertjax.objectives.job import SCORES, Pretraining
from bertjax.objectives.sampled_softmax import Sampler
from bertjax.storage import resuming, runs
from bertjax.storage.resuming import Json
from bertjax.system import cost, hosts, runtime
from bertjax.system.files import PathLike, as_path
from bertjax.tokenization.tokenizer import Tokenizer
from bertjax.training import checkpoint
from bertjax.training.fit import Run, Stage
from bertjax.training.shared_work import SharedWork
from bertjax.weights import Weights, weights_of, with_weights
from bertjax.workflows.corpora import open_corpus
from bertjax.workflows.devices import announce, arrange, network_options, trainer_for
from bertjax.workflows.starts import at_depth, initial_weights, weights_fingerprint
from bertjax.workflows.teachers import require_pretraining_teacher

_WARNED_DAYS = 14


@dataclass(frozen=True)
class _Pretrain(PretrainSettings):
    corpus: Sources
    """What `prepare` made, or raw text to prepare with the defaults."""
    _: KW_ONLY
    out: PathLike
    """The run's folder."""
    init: PathLike | Bert | None = None
    """A model whose weights to start from."""
    teacher: PathLike | Bert | None = None
    """A pretrained model with the corpus's vocabulary, whose guesses are learnt too."""
    activation: str | Activation | None = None  # type: ignore[assignment]


@takes(_Pretrain)
def pretrain(call: _Pretrain, stated: Stated) -> Bert:
    """Pretrain a model, or resume the run that is in `out`. `activation` may be a function."""
    folder, stated = as_path(call.out), with_named_activation(stated)
    return run_pretraining(call.corpus, folder, call.init, stated, SharedWork(), taught_by=call.teacher)


def with_named_activation(settings: Mapping[str, Any]) -> Json:
    """What is stated, with a name in place of any function."""
    stated = resuming.stated_in(settings)
    return stated | ({"activation": activation_name(stated["activation"])} if "activation" in stated else {})


def run_pretraining(
    corpus: Sources,
    folder: Path,
    init: PathLike | Bert | None,
    stated: Json,
    shared: SharedWork,
    recipe: Recipe | None = None,
    taught_by: PathLike | Bert | None = None,
) -> Bert:
    """A new run takes `recipe` if there is one, and else that which the settings give."""
    runtime.set_up()
    hosts.connect(stated)
    with runs.claimed(folder):
        stored = runs.resumed(folder, runs.PRETRAINING, PretrainSettings, stated)
        settings = resuming.settings_of(stored, PretrainSettings, stated)
        start, teacher = _loaded(init), _loaded(taught_by)
        origin, tokenizer = (weights_fingerprint(start), start.tokenizer) if start else (None, None)
        start_len = start.longest if start else 0
        if stored:
            # Once there is a checkpoint, the initial weights are not needed again.
            if start or not hosts.on_first(lambda: checkpoint.latest_step(folder)):
                runs.require_same(folder, {"init": origin})
            recipe, origin, start_len = (
                resuming.recipe_of(stored, Recipe),
                stored["init"],
                stored["start_len"],
            )
            tokenizer = hosts.together(lambda: runs.tokenizer_of(folder, stored)) if origin else None
        elif recipe is None:  # So that a mistake shows before any text is prepared.
            _require_used(settings, recipe_for(settings, start))
        if settings.new_vocabulary:
            tokenizer = None
        elif teacher and not tokenizer:
            tokenizer = teacher.tokenizer
        text = open_corpus(corpus, folder, init or taught_by or folder, tokenizer, shared=True)
        recipe, tokenizer = recipe or recipe_for(settings, start, text, teacher), tokenizer or text.tokenizer
        if teacher:
            require_pretraining_teacher(teacher, recipe, tokenizer)
        if stored and "activation" not in stated:
            activation = runs.activation_of(folder, stored)
        else:
            activation = activation_for(recipe, start, stated)
        network = abstract_network(recipe.model, trained_in(recipe.rows), activation=activation)
        works = works_of(recipe, teacher.config if teacher else None)
        executions = [arrange(work, settings, shared) for work in works]
        size, vocabulary = recipe.candidates, recipe.model.vocab_size
        counts = shared.once((text.fingerprint, vocabulary), lambda: Statistics(text.train, vocabulary))
        sampler = shared.once((counts, size), lambda: Sampler(counts.tokens, size)) if size else None
        jobs = [
            Pretraining(
                Rows(text.train, text.tokenizer, phase.rows),
                phase.batch_size,
                phase.steps.start,
                sampler,
                recipe.optimizer.steps,
            )
            for phase in recipe.phases
        ]
        marks: Json = {"corpus": text.fingerprint, "init": origin}
        marks["teacher"] = teacher and weights_fingerprint(teacher)
        if own_losses := jobs[0].sample_losses(network):
            marks["first_loss"] = own_losses
        runs.open_run(folder, recipe, network, tokenizer, start_len, settings, **marks)

        announce(Bert(network, tokenizer), executions[0])
        stages = [
            _stage(phase, execution, job, network, teacher, text, settings, shared)
            for phase, execution, job in zip(recipe.phases, executions, jobs, strict=True)
        ]
        _announce(recipe, executions, checkpoint.latest_step(folder) if hosts.is_first() else 0)
        run = Run(
            folder,
            stages,
            recipe.optimizer,
            settings.seed,
            pretraining_intervals(settings),
            # Guessing gives a loss of ln(vocabulary). What it gives for a user's objective is not known.
            loss_limit=math.inf if own_losses else 5 * math.log(vocabulary),
            dtype=network_options(executions[0])["dtype"],
            role_of=family_of(recipe.model).role,
            scored_on=_scored_on(text, recipe.phases[-1], settings),
        )
        weights, result = run.fit(partial(_first_weights, network, recipe, counts, start, tokenizer, shared))
    lengths = [phase.rows.seq_len for phase in recipe.phases]
    bert = Bert(with_weights(network, weights), tokenizer, None, lengths[-1], max(start_len, *lengths))
    bert.summary = {"parameters": bert.parameters} | dict.fromkeys(SCORES) | result
    return bert


def _loaded(model: PathLike | Bert | None) -> Bert | None:
    return None if model is None else hosts.together(lambda: load(model))


def recipe_for(
    settings: PretrainSettings, start: Bert | None, text: Corpus | None = None, teacher: Bert | None = None
) -> Recipe:
    usual = objective_of(start.network) if start else FAMILIES[settings.family or "bert"].usual_objective
    objective = settings.objective or usual
    needs, shape = needs_of(objective), start.config if start else None
    if text is None:
        return make_recipe(settings, needs, shape)
    vocab_size = len(text.tokenizer) if settings.new_vocabulary or not start else None
    return make_recipe(settings, needs, shape, vocab_size, text.summary["tokens"], taught=bool(teacher))


def activation_for(recipe: Recipe, start: Bert | None, stated: Json) -> Activation:
    if start and "activation" not in stated:
        return get_activation(remembered(start.network.encoder.activation))
    return get_activation(recipe.model.activation)


def _require_used(settings: PretrainSettings, recipe: Recipe) -> None:
    objective = recipe.rows.objective
    stated = settings.changed("mask_rate", "mask_mix", "whole_word") if objective == "ltr" else []
    require(not stated, f"{as_flags(stated)} would do nothing here, since ltr masks nothing. Leave it out.")


def _scored_on(text: Corpus, last: Phase, settings: PretrainSettings) -> str:
    rows = held_out_rows(text, last.rows.objective, last.rows.seq_len)
    count = min(held_out_sample(settings, last.batch_size)[1], rows.per_epoch)
    return f"{count} rows of {last.rows.seq_len} for {last.rows.objective} from {text.fingerprint}"


def _first_weights(
    network: Network,
    recipe: Recipe,
    counts: Statistics,
    start: Bert | None,
    tokenizer: Tokenizer,
    shared: SharedWork,
) -> Weights:
    seed, model = recipe.rows.seed, recipe.model

    def vectors(width: int) -> np.ndarray:
        return shared.once(
            (counts, width, seed), lambda: counts.word_vectors(width, np.random.default_rng(seed))
        )

    known = weights_of(at_depth(start, model.layers).network) if start else {}
    if start and start.tokenizer != tokenizer:
        known = with_vocabulary(known, family_of(model).token_table, start.tokenizer, tokenizer, vectors)
    elif not recipe.head_start:
        return initial_weights(network, seed, known)
    weights = initial_weights(network, seed, known)
    if recipe.head_start:
        mask_id = tokenizer.special_id("mask")
        weights = with_head_start(weights, model, recipe.head_start, counts.tokens, vectors, mask_id)
    # Another processor's linear algebra would round them otherwise.
    return hosts.first_hosts(weights)


def _stage(
    phase: Phase,
    execution: cost.Execution,
    job: Pretraining,
    network: Network,
    teacher: Bert | None,
    text: Corpus,
    settings: PretrainSettings,
    shared: SharedWork,
) -> Stage:
    objective, length, rows = phase.rows.objective, phase.rows.seq_len, job.source
    held_out, sample = held_out_rows(text, objective, length), held_out_sample(settings, phase.batch_size)
    trainer = trainer_for(
        execution, job, network, shared, (objective, job.sampler), teacher.network if teacher else None
    )
    epochs = len(phase.steps) * phase.batch_size / rows.per_epoch
    shape = f"{len(phase.steps):,} steps of {phase.batch_size} x {length} tokens ({epochs:,.2f} epochs)"
    log.info(f"Then: {shape}, {execution}." if phase.steps.start else f"Training: {objective}, {shape}.")
    for part, source in ("training", rows), ("held-out", held_out):
        if source.planner.pairs and source.planner.dominated and not phase.steps.start:
            log.info(
                "The %s text is mostly one document, so random sentences come from far away in it.", part
            )
    return Stage(
        trainer,
        phase.steps,
        lambda weights, final: trainer.score(weights, min(sample[final], held_out.per_epoch), held_out.batch),
        execution.mfu_per_token,
    )


def _announce(recipe: Recipe, executions: list[cost.Execution], done: int) -> None:
    line = "Optimizer: {optimizer}, peak rate {lr:g} after {warmup_steps:,} steps, decay {weight_decay:g}."
    log.info("%s Dropout: %g.", line.format_map(vars(recipe.optimizer)), recipe.model.dropout)
    left = [len(range(max(done, phase.steps.start), phase.steps.stop)) for phase in recipe.phases]
    seconds = [execution.seconds(PlanSettings.utilisation) for execution in executions]
    days = sum(steps * (second or 0) for steps, second in zip(left, seconds, strict=True)) / 86_400
    if days >= _WARNED_DAYS:
        log.warning(
            f"this run will take roughly {days / 7:,.0f} weeks on {executions[0].hardware}. `bertjax plan` "
            "gives the time on other devices. Ctrl-C saves and stops, and the run can go on there."
        )
