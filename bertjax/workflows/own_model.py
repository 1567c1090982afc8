"""train and make_optimizer: bertjax's loop and optimizer, for a user's own model."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, asdict, dataclass
from numbers import Number
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from bertjax.config.defaults import own_model_intervals
from bertjax.config.keywords import Stated, takes
from bertjax.config.schema import OptimizerConfig
from bertjax.config.settings import TrainSettings
from bertjax.errors import require
from bertjax.model.families.catalog import FAMILIES
from bertjax.storage import resuming, runs
from bertjax.system import runtime
from bertjax.system.files import PathLike, as_path
from bertjax.tasks.arrays import Arrays, Loss, rows_of
from bertjax.training.fit import Run, Stage
from bertjax.training.loop import Trainer
from bertjax.training.optimizers.chain import optimizer_chain
from bertjax.training.sharding import Layout
from bertjax.weights import Weights, variables_of, weights_of, with_weights

_SAMPLED_EXAMPLES = 8


@dataclass(frozen=True)
class _Train(TrainSettings):
    model: Any
    """A Flax NNX module that holds no state but its weights, or any tree of arrays."""
    loss: Loss
    """`loss(model, inputs, labels)` gives each example's loss. It sees all of a step's examples at once."""
    inputs: Any
    """An array with a row for each example, or a tree of them, such as a dict or `Inputs`."""
    labels: Any
    """The same, or None."""
    _: KW_ONLY
    score: Callable[[Any], Mapping[str, Any]]
    """`score(model)` gives a dict of held-out scores."""
    out: PathLike
    """The run's folder."""


@takes(_Train)
def train(call: _Train, stated: Stated) -> Any:
    """Train a copy of any model on arrays with AdamW, or resume the run in `out`. Returns the copy."""
    model, stated, folder = call.model, resuming.stated_in(stated), as_path(call.out)
    inputs, labels, weights = _as_arrays(call.inputs), _as_arrays(call.labels), weights_of(model)
    counts = sorted({len(array) if array.ndim else 0 for array in jax.tree.leaves((inputs, labels))})
    require(
        len(counts) == 1 and counts[0] and jax.tree.leaves(inputs),
        f"the inputs and labels must have a row for each example, and have {' and '.join(map(str, counts))}.",
    )
    stateless = not isinstance(model, nnx.Module) or len(nnx.to_flat_state(nnx.state(model))) == len(weights)
    require(
        weights and stateless,
        "the model must hold nnx.Param weights and no other state, such as BatchNorm's or Dropout's.",
    )
    runtime.set_up()
    marks = {"train": _fingerprint((inputs, labels)), "first_loss": _signature(call, inputs, labels)}

    with runs.claimed(folder):
        stored = runs.resumed(folder, runs.OWN_MODEL, TrainSettings, stated)
        settings = resuming.settings_of(stored, TrainSettings, stated)
        frozen = _frozen(model, weights, tuple(settings.frozen))
        trained = {name: weight for name, weight in weights.items() if name not in frozen}
        warm_up = settings.steps // 10 if settings.warmup_steps is None else settings.warmup_steps
        optimizer = OptimizerConfig(settings.steps, settings.lr, warm_up, settings.weight_decay)
        optimizer = OptimizerConfig(**stored["optimizer"]) if stored else optimizer
        described = {"own_model": type(model).__name__, "optimizer": asdict(optimizer), "seed": settings.seed}
        described |= {"batch_size": settings.batch_size} | ({"frozen": settings.frozen} if frozen else {})
        runs.open_own_run(folder, described | marks, settings)

        layout = Layout.of_all_hosts()

        def holding(trained: Weights) -> Any:
            return with_weights(model, layout.collect(trained) | frozen)

        def scores(trained: Weights, _: bool) -> dict[str, float]:
            return {name: float(score) for name, score in call.score(holding(trained)).items()}

        job = Arrays(inputs, labels, call.loss, settings.batch_size, settings.seed)
        stage = Stage(Trainer(model, job, layout, frozen=frozen), range(settings.steps), scores)
        run = Run(folder, [stage], optimizer, settings.seed, own_model_intervals(settings))
        # Copies, since training reuses its weights' memory.
        return holding(run.fit(lambda: jax.device_put(trained, may_alias=False))[0])


def _as_arrays(tree: Any) -> Any:
    """A list is one array, and so is a tuple of numbers or of lists."""

    def is_array(node: Any) -> bool:
        plain = type(node) is tuple and all(isinstance(item, Number | list) for item in node)
        return plain or isinstance(node, list)

    return jax.tree.map(np.asarray, tree, is_leaf=is_array)


def _fingerprint(tree: Any) -> str:
    digest = hashlib.sha256()
    for array in jax.tree.leaves(tree):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]


def _signature(call: _Train, inputs: Any, labels: Any) -> list[float]:
    """The untrained model's losses and scores, by which a run knows another model, loss or held-out set."""
    sample = rows_of((inputs, labels), slice(_SAMPLED_EXAMPLES))
    with jax.default_matmul_precision("highest"):
        losses = jax.jit(call.loss)(call.model, *sample)
    require(
        losses.shape == (len(jax.tree.leaves(sample)[0]),),
        "loss must give one number for each example, not their mean.",
    )
    return [*losses.tolist(), *map(float, call.score(call.model).values())]


def _frozen(model: Any, weights: Weights, prefixes: tuple[str, ...]) -> Weights:
    # As the user sees them. A narrowing layer's `kernel` is stored as its `weight`.
    names = list(variables_of(model) if isinstance(model, nnx.Module) else weights)
    for prefix in prefixes:
        known = any(name.startswith(prefix) for name in names)
        require(known, f"no weight's name starts with {prefix!r}. The first is {names[0]!r}.")
    frozen = {
        stored: jnp.asarray(weights[stored])
        for name, stored in zip(names, weights, strict=True)
        if name.startswith(prefixes)
    }
    require(len(frozen) < len(weights), "every weight is frozen, so there is nothing to train.")
    return frozen


def make_optimizer(config: OptimizerConfig) -> optax.GradientTransformation:
    """The optimizer that `config` describes, with its schedule, as plain optax. It knows a BERT's weights."""
    return optimizer_chain(config, FAMILIES["bert"].role)
