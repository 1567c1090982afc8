"""A run from wherever it stands to its end: the loop's steps, logged, scored and saved."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from etils.epath import Path

from bertjax.config import Cadence, OptimizerConfig
from bertjax.messages import log
from bertjax.training import checkpoint
from bertjax.training.checkpoint import Best, Scores
from bertjax.training.loop import Diverged, Step, Trainer, require_finite
from bertjax.training.metrics import MetricsLog, Record, read_records
from bertjax.training.optimizer import learning_rate, make_optimizer
from bertjax.training.progress import Display
from bertjax.training.sparse import UsedRows
from bertjax.training.step import Scalars, State
from bertjax.weights import Weights, weights_of

_KEPT = 3


class Judge(NamedTuple):
    """How a run is scored on held-out data."""

    score: Callable[[Weights, bool], Scores]
    """From the weights, and whether they are the last step's."""
    ranked_by: str | None = None
    """If given, the run's result is the scored step at which this score was highest, not the last."""


def fit(
    trainer: Trainer,
    initial_weights: Callable[[], Weights],
    config: OptimizerConfig,
    seed: int,
    cadence: Cadence,
    judge: Judge,
    folder: Path,
    used: UsedRows | None = None,
) -> tuple[Weights, Record]:
    """The resulting weights, and their step and held-out scores with the whole run's speed."""
    done, shapes = checkpoint.latest_step(folder), weights_of(trainer.network)

    def restore(step: int, part: str = "weights", like: Any = shapes) -> Any:
        return checkpoint.restore(folder, step, part, like, trainer.layout.replicated)

    weights, scores = None, None
    if done == config.steps:
        log.info("The run is finished already.")
    else:
        optimizer, narrow = make_optimizer(config), used.narrow if used else dict
        if done:
            log.info("Resuming after step %d.", done)
            like = jax.eval_shape(lambda each: optimizer.init(narrow(each)), shapes)
            state = State(narrow(restore(done)), restore(done, "optimizer", like))
        else:
            state = trainer.start(narrow(initial_weights()), optimizer)
        steps = trainer.steps(state, optimizer, seed, range(done, config.steps))
        weights, scores = _attend(steps, done, config, cadence, judge, folder, used)

    step, scores = checkpoint.best_of(folder) or (config.steps, scores)
    weights = weights if weights and step == config.steps else restore(step)
    last = (read_records(folder) or [{}])[-1]
    speed = last["tokens"] / last["seconds"] if last else None
    return weights, {"step": step, "tokens_per_second": speed} | (scores or judge.score(weights, True))


def _attend(
    steps: Iterator[Step],
    done: int,
    config: OptimizerConfig,
    cadence: Cadence,
    judge: Judge,
    folder: Path,
    used: UsedRows | None,
) -> tuple[Weights, Scores]:
    """Logs, scores and saves the steps as they come. Returns the last one's weights and scores."""
    schedule, best = jax.jit(learning_rate(config)), checkpoint.best_of(folder)
    with (
        checkpoint.saving(folder, newest=1 if judge.ranked_by else _KEPT) as save,
        closing(MetricsLog(folder, done)) as metrics,
        closing(Display(done, config.steps)) as display,
    ):
        interval = _Interval(metrics.resumed_from)
        for step in steps:
            state, final = step.state, step.number == config.steps
            interval.add(step)
            display.advance(step.number)
            logged, scored, saved = (
                step.number % every == 0 or final
                for every in (cadence.log_every, cadence.eval_every, cadence.save_every)
            )
            if not (logged or scored or saved or step.number == 1):
                continue
            record, seconds_per_step = interval.close(step.number)
            display.report(record, seconds_per_step)
            if scored or saved:
                if not _all_finite(state):
                    raise Diverged(step.number)
                state = state._replace(weights=used.widen(state.weights, step.number)) if used else state
            scores = judge.score(state.weights, final) if scored else {}
            if scored:
                require_finite(step.number, scores)
                log.info("step %d held out: %s", step.number, _describe(scores))
            metrics.write(record | {"lr": float(schedule(step.number - 1))} | scores)
            if scored and (name := judge.ranked_by):
                saved = True
                if best is None or scores[name] >= best.scores[name]:
                    best = Best(step.number, scores)
            if saved:
                # Nothing follows the last step, and the optimizer's state is twice the size of the weights.
                save(step.number, {"weights": state.weights} if final else state._asdict(), best)
            interval.restart_clock()
    return state.weights, scores


def _describe(scores: Scores) -> str:
    return "  ".join(f"{name} {value:.4f}" for name, value in scores.items())


@jax.jit
def _all_finite(state: State) -> jax.Array:
    return jnp.stack([jnp.isfinite(each).all() for each in jax.tree.leaves(state)]).all()


class _Interval:
    """The steps since the last record. Its clock leaves out compiling, scoring and saving."""

    def __init__(self, last: Record) -> None:
        self.tokens: int = last.get("tokens", 0)
        self.seconds: float = last.get("seconds", 0.0)
        self._scalars: list[Scalars] = []
        self._new_tokens = 0
        self.restart_clock()

    def restart_clock(self) -> None:
        self._started = time.perf_counter()

    def add(self, step: Step) -> None:
        self._scalars.append(step.scalars)
        self._new_tokens += step.tokens
        self._started += step.compile_seconds

    def close(self, step: int) -> tuple[Record, float]:
        """Waits for the device. Returns the means over the steps, and the seconds that each took."""
        scalars = jax.device_get(self._scalars)
        seconds = time.perf_counter() - self._started
        for number, each in enumerate(scalars, step + 1 - len(scalars)):
            require_finite(number, each)
        means = {f"train_{name}": float(np.mean([each[name] for each in scalars])) for name in scalars[0]}
        self.tokens += self._new_tokens
        self.seconds += seconds
        record = {
            "step": step,
            "train_loss": sum(value for name, value in means.items() if name.endswith("_loss")),
            **means,
            "tokens_per_second": self._new_tokens / seconds,
            "tokens": self.tokens,
            "seconds": self.seconds,
        }
        self._scalars, self._new_tokens = [], 0
        return record, seconds / len(scalars)
