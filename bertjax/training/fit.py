"""A run from wherever it stands to its end: the loop's steps, logged, scored and saved."""

import math
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from etils.epath import Path
from jax.typing import DTypeLike

from bertjax.config.merit import merit
from bertjax.config.schema import Intervals, OptimizerConfig
from bertjax.messages import log
from bertjax.system import hosts
from bertjax.training import checkpoint, signals
from bertjax.training.checkpoint import Best, Parts, Scores
from bertjax.training.loop import Diverged, Step, Trainer, require_finite
from bertjax.training.optimizers.chain import learning_rate, optimizer_chain
from bertjax.training.reporting.meter import Meter
from bertjax.training.reporting.metrics import Record, metrics_log, read_records, save_result
from bertjax.training.reporting.profiling import profiled
from bertjax.training.reporting.progress import Display
from bertjax.training.sparse import UsedRows
from bertjax.training.step import State
from bertjax.weights import RoleOf, Weights, role_by_shape


class Stage(NamedTuple):
    """Steps that one trainer takes. A run's stages share their weights and their layout."""

    trainer: Trainer
    steps: range
    score: Callable[[Weights, bool], Scores]
    """On held-out data, from the weights and whether they are the last step's."""
    mfu_per_token: float | None = None
    """The share of the devices' peak arithmetic that one token a second uses."""


@dataclass(frozen=True)
class Run:
    folder: Path
    stages: Sequence[Stage]
    config: OptimizerConfig
    seed: int
    intervals: Intervals
    ranked_by: str | None = None
    """If given, the run's result is the scored step at which this score was best, not the last."""
    loss_limit: float = math.inf
    """A step whose loss is higher has diverged."""
    used: UsedRows | None = None
    dtype: DTypeLike = jnp.float32
    """Of the optimizer's matrix products."""
    role_of: RoleOf = role_by_shape
    scored_on: str = ""
    """Names the held-out data, so that a report compares only like scores."""
    scores_start: bool = False
    """Whether the initial weights are a model in their own right, which a step must beat to be the result."""

    def fit(self, initial_weights: Callable[[], Weights]) -> tuple[Weights, Record]:
        """The resulting weights, whole on each host, with their step and scores and the run's speed."""
        first, last = self.stages[0].trainer, self.config.steps
        layout, shapes = first.layout, first.trained_shapes
        optimizer = first.shared.once(
            (self.config, self.role_of, str(self.dtype), layout),
            lambda: optimizer_chain(self.config, self.role_of, self.dtype, layout.share_out),
        )
        narrow = self.used.narrow if self.used else dict

        def like(step: int) -> Parts:
            if step == last:
                return layout.abstract({"weights": shapes})
            moments = jax.eval_shape(lambda weights: optimizer.init(narrow(weights)), shapes)
            return layout.abstract(State(shapes, moments)._asdict())

        done, parts = checkpoint.resume(self.folder, like)
        best = hosts.together(lambda: checkpoint.best_of(self.folder, done)) if done else None
        initial = initial_weights() if self.scores_start or not done else {}
        start = self._score(self.stages[0], layout.place(initial), 0, {}) if self.scores_start else {}
        if not done:
            best = self._start_as_best(initial, start) if self.scores_start else None
            state = first.start(narrow(initial), optimizer)
        del initial
        if done == last:
            log.info("The run is finished already.")
            weights, scores = parts.pop("weights"), None
        else:
            if done:
                log.info("Resuming after step %d.", done)
                state = State(layout.place(narrow(parts.pop("weights"))), parts.pop("optimizer"))
            weights, scores, best = self._log_and_save(self._steps(state, optimizer, done), done, best, start)

        step, scores = best or (last, scores)
        if step != last:
            weights = checkpoint.restore(self.folder, step, like(last))["weights"]
        totals = hosts.on_first(lambda: (read_records(self.folder) or [{}])[-1])
        speed = totals["tokens"] / totals["seconds"] if totals else None
        scores = scores or self.stages[-1].score(weights, True)
        result = {"step": step, "tokens_per_second": speed} | scores
        result |= {f"start_{name}": score for name, score in start.items()}
        hosts.on_first(lambda: save_result(self.folder, result | {"scored_on": self.scored_on}))
        return layout.collect(weights), result

    def _start_as_best(self, weights: Weights, scores: Scores) -> Best:
        weights = self.stages[0].trainer.layout.place(weights)
        best = Best(0, scores)
        hosts.on_first(lambda: checkpoint.discard(self.folder))  # A command may have stopped after saving it.
        with checkpoint.saving(self.folder, self.intervals.keep) as saver:
            saver.save(0, {"weights": weights}, best)
        return best

    def _is_best(self, scores: Scores, best: Best | None) -> bool:
        """Of equals the later, but for the initial weights."""
        if not (scores and self.ranked_by and best):
            return bool(scores and self.ranked_by)
        new, old = (merit(self.ranked_by, compared[self.ranked_by]) for compared in (scores, best.scores))
        return new > old or (new == old and best.step > 0)

    def _steps(self, state: State, optimizer: Any, done: int) -> Generator[Step, None, None]:
        for stage in self.stages:
            left = range(max(done, stage.steps.start), stage.steps.stop)
            for step in stage.trainer.steps(state, optimizer, self.seed, left):
                state = step.state
                yield step

    def _log_and_save(
        self, steps: Generator[Step, None, None], done: int, best: Best | None, start: Scores
    ) -> tuple[Weights, Scores, Best | None]:
        """Logs, scores and saves the steps as they come. Returns the last one's weights and scores."""
        intervals, last = self.intervals, self.config.steps
        schedule, poll = jax.jit(learning_rate(self.config)), hosts.Poll()
        with (
            signals.deferred() as caught,
            checkpoint.saving(self.folder, intervals.keep) as saver,
            metrics_log(self.folder, done) as metrics,
            closing(Display(done, last, metrics.earlier, self.stages[0].trainer.shared)) as display,
            closing(steps),
        ):
            if intervals.profile and hosts.is_first():
                steps = profiled(steps, range(done, last), metrics.board)
            meter, timer = Meter(metrics.earlier, self.loss_limit), _Timer(intervals.save_minutes)
            for step in steps:
                stage = next(stage for stage in self.stages if step.number - 1 in stage.steps)
                state, final, border = step.state, step.number == last, step.number == stage.steps.stop
                meter.add(step)
                display.advance(step.number)
                stop, overdue = poll(caught.number, timer.rings())
                logged, scored, saved = (
                    step.number % every == 0 or border
                    for every in (intervals.log_every, intervals.eval_every, intervals.save_every)
                )
                saved = saved or bool(stop or overdue or (scored and self.ranked_by))
                if not (logged or scored or saved or step.number == 1):
                    continue
                record, seconds_per_step = meter.close(step.number, stage.mfu_per_token)
                display.report(record, seconds_per_step)
                saver.check()
                if scored or saved:
                    state = self._whole(step, stage)
                scores = self._score(stage, state.weights, step.number, start) if scored else {}
                if scored and intervals.diagnostics:
                    record["activations"] = stage.trainer.diagnose(step.state.weights, stage.steps)
                metrics.write(record | {"lr": float(schedule(step.number - 1))} | scores, at_once=saved)
                if self._is_best(scores, best):
                    best = Best(step.number, scores)
                if saved:
                    # Nothing follows the last step, and the optimizer's state is most of the size.
                    saver.save(step.number, {"weights": state.weights} if final else state._asdict(), best)
                    timer.restart()
                if stop:
                    break
                meter.restart_clock()
            if final and self.ranked_by:
                saver.keep = 1
        if stop := max(hosts.exchange(caught.number)):
            log.info("Stopped after step %d, which is saved. The same command resumes the run.", step.number)
            signals.obey(stop)
        return state.weights, scores, best

    def _whole(self, step: Step, stage: Stage) -> State:
        """Its state, fit to be scored and saved."""
        if not _all_finite(step.state):
            raise Diverged(step.number)
        if self.used is None:
            return step.state
        return step.state._replace(
            weights=self.used.widen(step.state.weights, step.number, stage.trainer.layout)
        )

    def _score(self, stage: Stage, weights: Weights, step: int, start: Scores) -> Scores:
        """`start` holds any scores of the initial weights, to show beside these."""
        # The first host's, so that all agree on the best step to the last bit.
        scores = hosts.exchange(stage.score(weights, step == self.config.steps))[0]
        require_finite(step, scores)
        shown = [
            f"{name} {score:.4f}" + (f" (from {start[name]:.4f})" if start else "")
            for name, score in scores.items()
        ]
        log.info("step %d held out: %s", step, "  ".join(shown))
        return scores


@jax.jit
def _all_finite(state: State) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(state)]).all()


class _Timer:
    """Rings once after each restart, on the first host."""

    def __init__(self, minutes: float) -> None:
        self._seconds = 60 * minutes if hosts.is_first() else math.inf
        self.restart()

    def restart(self) -> None:
        self._due = time.monotonic() + self._seconds

    def rings(self) -> bool:
        ringing = time.monotonic() >= self._due
        if ringing:
            self._due = math.inf
        return ringing
