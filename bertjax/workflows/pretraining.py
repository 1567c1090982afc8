"""pretrain: a corpus to a run."""

import hashlib
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from bertjax import runs, runtime
from bertjax.bert import Bert, load
from bertjax.config import PretrainSettings
from bertjax.data.rows import Rows
from bertjax.data.sources import Sources
from bertjax.files import PathLike, as_path
from bertjax.messages import log
from bertjax.model.activations import activation_name
from bertjax.model.heads import Network, abstract_network, random_weights
from bertjax.presets import Recipe, held_out_sample, make_cadence, make_recipe
from bertjax.tasks.pretraining import SCORES, Pretraining, heads_for, held_out_rows, objective_of
from bertjax.training.fit import fit
from bertjax.training.loop import Trainer
from bertjax.weights import Weights, weights_of, with_weights
from bertjax.workflows.common import choose_layout, open_corpus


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
    layout = choose_layout(recipe.model, rows, recipe.batch_size, chosen.accumulate)
    heads = heads_for(objective)
    runs.open_run(
        folder, recipe, heads, text.tokenizer, text.fingerprint, _fingerprint(start) if start else None
    )

    held_out = held_out_rows(text, objective, chosen.seq_len)
    task = Pretraining(rows, held_out, recipe.batch_size, *held_out_sample(chosen, recipe.batch_size))
    network = abstract_network(recipe.model, heads, dtype=runtime.matmul_type(chosen.precision))
    trainer = Trainer(network, task, layout)
    _announce(Bert(network, text.tokenizer), recipe, task, layout.passes)
    weights, result = fit(
        trainer,
        lambda: _initial_weights(network, chosen.seed, start),
        recipe.optimizer,
        chosen.seed,
        make_cadence(chosen),
        folder,
    )
    bert = Bert(with_weights(abstract_network(recipe.model, heads), weights), text.tokenizer, chosen.seq_len)
    bert.summary = {"parameters": bert.parameters} | dict.fromkeys(SCORES) | result
    return bert


def _fingerprint(bert: Bert) -> str:
    digest = hashlib.sha256()
    for _, array in sorted(weights_of(bert.network).items()):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]


def _initial_weights(network: Network, seed: int, start: Bert | None) -> Weights:
    weights = random_weights(network, seed)
    if start is None:
        return weights
    known = weights_of(start.network)
    new = {".".join(name.split(".")[:2]) for name in weights.keys() - known.keys()}
    if new:
        log.info("Not in the --init model, so starting from random weights: %s.", ", ".join(sorted(new)))
    # Copies, since training reuses its weights' memory and the caller may still want theirs.
    return {name: jnp.array(known.get(name, array)) for name, array in weights.items()}


def _announce(bert: Bert, recipe: Recipe, task: Pretraining, passes: int) -> None:
    rows = task.train
    optimizer, precision = recipe.optimizer, jnp.dtype(bert.network.encoder.dtype)
    log.info(
        "Devices: %s, %s%s.",
        runtime.describe_devices(),
        precision,
        f", {passes} passes a step" * (passes > 1),
    )
    log.info("Model: %s.", bert)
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
