"""pretrain: a corpus to a run."""

from dataclasses import replace
from typing import Any

from bertjax import runs, runtime
from bertjax.bert import Bert, load
from bertjax.data.rows import Rows
from bertjax.data.sources import Sources
from bertjax.files import PathLike, as_path
from bertjax.messages import log
from bertjax.model.activations import activation_name
from bertjax.model.heads import abstract_network
from bertjax.presets import Recipe, held_out_sample, make_cadence, make_recipe
from bertjax.settings import PretrainSettings
from bertjax.tasks.pretraining import SCORES, Pretraining, heads_for, held_out_rows, objective_of
from bertjax.training.fit import Judge, fit
from bertjax.training.loop import Trainer
from bertjax.weights import weights_of, with_weights
from bertjax.workflows.common import (
    announce,
    choose_layout,
    initial_weights,
    open_corpus,
    weights_fingerprint,
)


def pretrain(corpus: Sources, *, out: PathLike, init: PathLike | Bert | None = None, **settings: Any) -> Bert:
    """Pretrain in the folder `out`, or resume the run that is there.

    `corpus` is what `prepare` made, or raw text to prepare with the defaults. `init` is a model whose
    weights to start from. `settings` are the fields of `PretrainSettings`; `activation` may be a function.
    """
    if settings.get("activation") is not None:
        settings["activation"] = activation_name(settings["activation"])
    chosen = PretrainSettings.given(settings)
    folder = as_path(out)
    runs.require_usable(folder)
    runtime.set_up()
    start = None if init is None else load(init)
    objective = chosen.objective or (objective_of(start.network) if start else "mlm+nsp")
    recipe = make_recipe(chosen, objective, start.config if start else None)

    text = open_corpus(corpus, folder, init, start.tokenizer if start else None)
    if start is None:
        recipe = replace(recipe, model=replace(recipe.model, vocab_size=len(text.tokenizer)))
    rows = Rows(text.train, text.tokenizer, recipe.rows)
    layout = choose_layout(recipe.model, recipe.batch_size, chosen.seq_len, rows.predicted, chosen.accumulate)
    heads = heads_for(objective)
    origin = weights_fingerprint(start) if start else None
    runs.open_run(folder, recipe, heads, text.tokenizer, corpus=text.fingerprint, init=origin)

    held_out = held_out_rows(text, objective, chosen.seq_len)
    task = Pretraining(rows, held_out, recipe.batch_size, *held_out_sample(chosen, recipe.batch_size))
    network = abstract_network(recipe.model, heads, dtype=runtime.matmul_type(chosen.precision))
    trainer = Trainer(network, task, layout)
    announce(Bert(network, text.tokenizer), layout)
    _announce(recipe, task)
    weights, result = fit(
        trainer,
        lambda: initial_weights(network, chosen.seed, weights_of(start.network) if start else {}),
        recipe.optimizer,
        chosen.seed,
        make_cadence(chosen),
        Judge(lambda weights, final: trainer.score(weights, task.held_out(final))),
        folder,
    )
    bert = Bert(
        with_weights(abstract_network(recipe.model, heads), weights), text.tokenizer, seq_len=chosen.seq_len
    )
    bert.summary = {"parameters": bert.parameters} | dict.fromkeys(SCORES) | result
    return bert


def _announce(recipe: Recipe, task: Pretraining) -> None:
    rows, optimizer = task.train, recipe.optimizer
    log.info(
        f"Training: {recipe.rows.objective}, {optimizer.steps:,} steps of {recipe.batch_size} x "
        f"{recipe.rows.seq_len} tokens ({optimizer.steps * recipe.batch_size / rows.per_epoch:,.2f} epochs), "
        f"peak rate {optimizer.lr:g} after {optimizer.warmup_steps:,} steps."
    )
    for part, each in ("training", rows), ("held-out", task.valid):
        if each.planner.pairs and each.planner.dominated:
            log.info(
                "The %s text is mostly one document, so random sentences come from far away in it.", part
            )
