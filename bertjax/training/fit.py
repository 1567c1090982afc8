"""A run from wherever it stands to its end: the loop's steps, logged, scored and saved."""

import time
from collections.abc import Callable
from contextlib import closing

import jax
import jax.numpy as jnp
import numpy as np
from etils.epath import Path

from bertjax.config import Cadence, OptimizerConfig
from bertjax.messages import log
from bertjax.training import checkpoint
from bertjax.training.loop import Diverged, Step, Trainer, require_finite
from bertjax.training.metrics import MetricsLog, Record
from bertjax.training.optimizer import learning_rate, make_optimizer
from bertjax.training.progress import Display
from bertjax.training.step import Scalars, State
from bertjax.weights import Weights, weights_of


def fit(
    trainer: Trainer,
    initial_weights: Callable[[], Weights],
    config: OptimizerConfig,
    seed: int,
    cadence: Cadence,
    folder: Path,
) -> tuple[Weights, Record]:
    """The final weights, and the final step's held-out scores with the whole run's speed."""
    optimizer, schedule = make_optimizer(config), jax.jit(learning_rate(config))
    done = checkpoint.latest_step(folder)
    if done:
        log.info("The run is finished already." if done == config.steps else f"Resuming after step {done}.")
        shapes = weights_of(trainer.network)
        like = State(shapes, jax.eval_shape(optimizer.init, shapes))._asdict()
        place = trainer.layout.replicated
        state = State(*(checkpoint.restore(folder, done, *each, place) for each in like.items()))
    else:
        state = trainer.start(initial_weights(), optimizer)

    scores: dict[str, float] = {}
    with (
        checkpoint.saving(folder) as save,
        closing(MetricsLog(folder, done)) as metrics,
        closing(Display(done, config.steps)) as display,
    ):
        interval = _Interval(metrics.resumed_from)
        for step in trainer.steps(state, optimizer, seed, range(done, config.steps)):
            state = step.state
            interval.add(step)
            display.advance(step.number)
            logged, scored, saved = (
                step.number % every == 0 or step.number == config.steps
                for every in (cadence.log_every, cadence.eval_every, cadence.save_every)
            )
            if not (logged or scored or saved or step.number == 1):
                continue
            record, seconds_per_step = interval.close(step.number)
            display.report(record, seconds_per_step)
            if (scored or saved) and not _all_finite(state):
                raise Diverged(step.number)
            if scored:
                scores = trainer.score(state.weights, final=step.number == config.steps)
                require_finite(step.number, scores)
                log.info("step %d held out: %s", step.number, _describe(scores))
            metrics.write(record | {"lr": float(schedule(step.number - 1))} | (scores if scored else {}))
            if saved:
                save(step.number, state)
            interval.restart_clock()

    speed = interval.tokens / interval.seconds if interval.seconds else None
    scores = scores or trainer.score(state.weights)
    return state.weights, {"step": config.steps, "tokens_per_second": speed} | scores


def _describe(scores: dict[str, float]) -> str:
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
