"""train: a user's own model, through the same loop."""

import hashlib
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import jax
import numpy as np
from flax import nnx

from bertjax import resuming, runs, runtime
from bertjax.config import OptimizerConfig
from bertjax.errors import require
from bertjax.files import PathLike, as_path
from bertjax.presets import own_cadence
from bertjax.settings import TrainSettings
from bertjax.tasks.arrays import Arrays, Loss
from bertjax.training.fit import Run, Stage
from bertjax.training.loop import Trainer
from bertjax.training.sharding import Layout
from bertjax.weights import Module, Weights, weights_of, with_weights


def train(
    model: Module,
    loss: Loss,
    inputs: Any,
    labels: Any,
    *,
    score: Callable[[Module], dict[str, Any]],
    out: PathLike,
    **settings: Any,
) -> Module:
    """Train a copy of any Flax NNX model on arrays, in the folder `out`, or resume the run that is there.

    `loss(model, inputs, labels)` gives each example's loss, and `score(model)` a dict of held-out scores.
    `settings` are the fields of `TrainSettings`.
    """
    stated, folder, weights = resuming.stated_in(settings, TrainSettings), as_path(out), weights_of(model)
    inputs, labels = np.asarray(inputs), np.asarray(labels)
    require(0 < len(inputs) == len(labels), f"there are {len(inputs):,} inputs and {len(labels):,} labels.")
    require(
        weights and len(nnx.to_flat_state(nnx.state(model))) == len(weights),
        "the model must hold nnx.Param weights and no other state, such as BatchNorm's or Dropout's.",
    )
    runtime.set_up()
    with jax.default_matmul_precision("highest"):
        first = jax.jit(loss)(model, inputs[:8], labels[:8])
    require(first.shape == (len(labels[:8]),), "loss must give one number for each example, not their mean.")
    # Scores too, so that those of another function or other held-out data are not mixed with the run's.
    signature = [*first.tolist(), *map(float, score(model).values())]
    digest = hashlib.sha256(np.ascontiguousarray(inputs).data)
    digest.update(np.ascontiguousarray(labels).data)

    with runs.claimed(folder):
        stored = runs.resumed(folder, runs.OWN_MODEL, TrainSettings, stated)
        chosen = resuming.settings_of(stored, TrainSettings, stated)
        warm_up = chosen.steps // 10 if chosen.warmup_steps is None else chosen.warmup_steps
        optimizer = OptimizerConfig(chosen.steps, chosen.lr, warm_up, chosen.weight_decay)
        optimizer = OptimizerConfig(**stored["optimizer"]) if stored else optimizer
        described = {"own_model": type(model).__name__, "optimizer": asdict(optimizer), "seed": chosen.seed}
        described |= {"batch_size": chosen.batch_size, "train": digest.hexdigest()[:16]}
        runs.open_own_run(folder, described | {"first_loss": signature}, chosen)
        layout = Layout.of_all_hosts()

        def scores(weights: Weights, _: bool) -> dict[str, float]:
            found = score(with_weights(model, layout.collect(weights)))
            return {name: float(each) for name, each in found.items()}

        task = Arrays(inputs, labels, loss, chosen.batch_size, chosen.seed)
        stage = Stage(Trainer(model, task, layout), range(chosen.steps), scores)
        run = Run(folder, [stage], optimizer, chosen.seed, own_cadence(chosen))
        return with_weights(model, run.fit(lambda: jax.device_put(weights, may_alias=False))[0])
