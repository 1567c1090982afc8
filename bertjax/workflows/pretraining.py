"""pretrain: a corpus to a run."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from etils.epath import Path

from bertjax import cost, hosts, resuming, runs, runtime
from bertjax.bert import Bert, load
from bertjax.config import as_flags
from bertjax.data.corpus import Corpus
from bertjax.data.rows import Rows
from bertjax.data.sources import Sources
from bertjax.data.statistics import Statistics
from bertjax.errors import require
from bertjax.files import PathLike, as_path
from bertjax.messages import log
from bertjax.model.activations import Activation, activation_name, get_activation, remembered
from bertjax.model.head_start import with_head_start
from bertjax.model.heads import Network, abstract_network
from bertjax.presets import Phase, Recipe, held_out_sample, make_cadence, make_recipe
from bertjax.resuming import Json
from bertjax.reuse import reused
from bertjax.settings import PlanSettings, PretrainSettings
from bertjax.tasks.pretraining import SCORES, Pretraining, heads_for, held_out_rows, objective_of
from bertjax.tasks.sampling import Sampler
from bertjax.training import checkpoint
from bertjax.training.fit import Run, Stage
from bertjax.weights import Weights, weights_of, with_weights
from bertjax.workflows.corpora import open_corpus
from bertjax.workflows.devices import announce, arrange, network_options, trainer_for
from bertjax.workflows.planning import work_of
from bertjax.workflows.starts import initial_weights, weights_fingerprint

_WARNED_DAYS = 14


def pretrain(corpus: Sources, *, out: PathLike, init: PathLike | Bert | None = None, **settings: Any) -> Bert:
    """Pretrain in the folder `out`, or resume the run that is there.

    `corpus` is what `prepare` made, or raw text to prepare with the defaults. `init` is a model whose
    weights to start from. `settings` are the fields of `PretrainSettings`; `activation` may be a function.
    """
    return run_pretraining(corpus, as_path(out), init, stated_with_activation(settings, PretrainSettings))


def stated_with_activation(settings: Mapping[str, Any], kind: type[PretrainSettings]) -> Json:
    """With a name in place of any function."""
    stated = resuming.stated_in(settings, kind)
    return stated | ({"activation": activation_name(stated["activation"])} if "activation" in stated else {})


def run_pretraining(
    corpus: Sources, folder: Path, init: PathLike | Bert | None, stated: Json, recipe: Recipe | None = None
) -> Bert:
    """A new run takes `recipe` if there is one, and else that which the settings give."""
    runtime.set_up()
    hosts.connect(stated)
    with runs.claimed(folder):
        stored = runs.resumed(folder, runs.PRETRAINING, PretrainSettings, stated)
        chosen = resuming.settings_of(stored, PretrainSettings, stated)
        start = None if init is None else hosts.together(lambda: load(init))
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
            _require_used(chosen, recipe_for(chosen, start))
        text = open_corpus(corpus, folder, init or folder, tokenizer, shared=True)
        recipe, tokenizer = recipe or recipe_for(chosen, start, text), tokenizer or text.tokenizer
        ways = [arrange(work_of(recipe.model, each), chosen) for each in recipe.phases]
        if stored and "activation" not in stated:
            activation = runs.activation_of(folder, stored)
        else:
            activation = activation_for(recipe, start, stated)
        network = abstract_network(recipe.model, heads_for(recipe.rows.objective), activation=activation)
        runs.open_run(
            folder, recipe, network, tokenizer, start_len, chosen, corpus=text.fingerprint, init=origin
        )

        announce(Bert(network, tokenizer), ways[0])
        size, vocabulary = recipe.candidates, recipe.model.vocab_size
        counts = reused((text.fingerprint, vocabulary), lambda: Statistics(text.train, vocabulary))
        sampler = reused((counts, size), lambda: Sampler(counts.tokens, size)) if size else None
        phases = zip(recipe.phases, ways, strict=True)
        stages = [_stage(*each, text, sampler, chosen, activation) for each in phases]
        _announce(recipe, ways, checkpoint.latest_step(folder) if hosts.is_first() else 0)
        # Guessing gives a loss of ln(vocabulary).
        limit = 5 * math.log(vocabulary)
        cadence, dtype = make_cadence(chosen), network_options(ways[0])["dtype"]
        options = {
            "loss_limit": limit,
            "dtype": dtype,
            "scored_on": _scored_on(text, recipe.phases[-1], chosen),
        }
        run = Run(folder, stages, recipe.optimizer, chosen.seed, cadence, **options)
        weights, result = run.fit(partial(_first_weights, network, recipe, counts, start))
    lengths = [each.rows.seq_len for each in recipe.phases]
    bert = Bert(with_weights(network, weights), tokenizer, None, lengths[-1], max(start_len, *lengths))
    bert.summary = {"parameters": bert.parameters} | dict.fromkeys(SCORES) | result
    return bert


def recipe_for(chosen: PretrainSettings, start: Bert | None, text: Corpus | None = None) -> Recipe:
    objective = chosen.objective or (objective_of(start.network) if start else "mlm+nsp")
    corpus = (None if start else len(text.tokenizer), text.summary["tokens"]) if text else ()
    return make_recipe(chosen, objective, start.config if start else None, *corpus)


def activation_for(recipe: Recipe, start: Bert | None, stated: Json) -> Activation:
    if start and "activation" not in stated:
        return get_activation(remembered(start.network.encoder.activation))
    return get_activation(recipe.model.activation)


def _require_used(chosen: PretrainSettings, recipe: Recipe) -> None:
    stated = chosen.changed("mask_rate", "mask_mix", "whole_word") if recipe.rows.objective == "ltr" else []
    require(not stated, f"{as_flags(stated)} would do nothing here, since ltr masks nothing. Leave it out.")


def _scored_on(text: Corpus, last: Phase, chosen: PretrainSettings) -> str:
    rows = held_out_rows(text, last.rows.objective, last.rows.seq_len)
    count = min(held_out_sample(chosen, last.batch_size)[1], rows.per_epoch)
    return f"{count} rows of {last.rows.seq_len} for {last.rows.objective} from {text.fingerprint}"


def _first_weights(network: Network, recipe: Recipe, counts: Statistics, start: Bert | None) -> Weights:
    seed = recipe.rows.seed
    weights = initial_weights(network, seed, weights_of(start.network) if start else {})
    if recipe.head_start is None:
        return weights

    def vectors(width: int) -> np.ndarray:
        return reused((counts, width, seed), lambda: counts.word_vectors(width, np.random.default_rng(seed)))

    weights = with_head_start(weights, recipe.model, recipe.head_start, counts.tokens, vectors)
    # Another processor's linear algebra would round them otherwise.
    return hosts.first_hosts(weights)


def _stage(
    phase: Phase,
    way: cost.Execution,
    text: Corpus,
    sampler: Sampler | None,
    chosen: PretrainSettings,
    activation: Activation,
) -> Stage:
    objective = phase.rows.objective
    rows, length = Rows(text.train, text.tokenizer, phase.rows), phase.rows.seq_len
    held_out, sample = held_out_rows(text, objective, length), held_out_sample(chosen, phase.batch_size)
    task = Pretraining(rows, phase.batch_size, phase.steps.start, sampler)
    trainer = trainer_for(way, task, heads_for(objective), sampler, activation=activation)
    epochs = len(phase.steps) * phase.batch_size / rows.per_epoch
    shape = f"{len(phase.steps):,} steps of {phase.batch_size} x {length} tokens ({epochs:,.2f} epochs)"
    log.info(f"Then: {shape}, {way}." if phase.steps.start else f"Training: {objective}, {shape}.")
    for part, each in ("training", rows), ("held-out", held_out):
        if each.planner.pairs and each.planner.dominated and not phase.steps.start:
            log.info(
                "The %s text is mostly one document, so random sentences come from far away in it.", part
            )
    return Stage(
        trainer,
        phase.steps,
        lambda weights, final: trainer.score(weights, min(sample[final], held_out.per_epoch), held_out.batch),
        way.mfu_per_token,
    )


def _announce(recipe: Recipe, ways: list[cost.Execution], done: int) -> None:
    line = "Optimizer: {optimizer}, peak rate {lr:g} after {warmup_steps:,} steps, decay {weight_decay:g}."
    log.info("%s Dropout: %g.", line.format_map(vars(recipe.optimizer)), recipe.model.dropout)
    left = [len(range(max(done, each.steps.start), each.steps.stop)) for each in recipe.phases]
    seconds = [way.seconds(PlanSettings.utilisation) for way in ways]
    days = sum(steps * (each or 0) for steps, each in zip(left, seconds, strict=True)) / 86_400
    if days >= _WARNED_DAYS:
        log.warning(
            f"this run will take roughly {days / 7:,.0f} weeks on {ways[0].hardware}. `bertjax plan` gives "
            "the time on other devices. Ctrl-C saves and stops, and the run can go on there."
        )
