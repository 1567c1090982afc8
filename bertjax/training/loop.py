"""The one loop: a generator of steps that keeps the devices busy and leaves the rest to its consumer."""

import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from bertjax.batch import Batch
from bertjax.errors import UsageError, require
from bertjax.messages import log
from bertjax.rounding import divide_up
from bertjax.system import hosts, runtime
from bertjax.training.job import Job
from bertjax.training.reporting.diagnostics import Diagnostics
from bertjax.training.sharding import Layout
from bertjax.training.shared_work import SharedWork
from bertjax.training.step import Program, Scalars, State
from bertjax.weights import Weights, weights_of

_STEPS_AHEAD = 2
_MOST_DIAGNOSED_STEPS = 64


class Diverged(UsageError):
    def __init__(self, step: int, sign: str = "the loss or the weights are no longer finite") -> None:
        super().__init__(
            f"training diverged at step {step}: {sign}. Earlier checkpoints are intact. "
            "Start again in another --out, with a lower --lr or a longer warm-up."
        )
        self.step = step


class Step(NamedTuple):
    number: int
    """Steps taken, this one included."""
    state: State
    """Valid until the next step is asked for, which reuses its memory."""
    scalars: Scalars
    """Still being computed: reading them waits for the device."""
    compile_seconds: float


class Trainer:
    """Trains and scores `network`, which may be abstract, on a job."""

    def __init__(
        self,
        network: Any,
        job: Job,
        layout: Layout,
        microbatches: int = 1,
        *,
        frozen: Weights | None = None,
        shared: SharedWork | None = None,
        kind: Hashable = None,
    ) -> None:
        """`frozen` are those of the network's weights that are not trained.

        Trainers of one `kind` have one network and loss, so what one compiles serves all with that `shared`.
        """
        self.job, self.layout, self.shared = job, layout, shared or SharedWork()
        self.frozen = layout.place(frozen or {})
        self.program = self.shared.once(
            (Program, kind or self), lambda: Program(network, job, layout, microbatches)
        )
        self._score = self.shared.once((self.program, "score"), lambda: jax.jit(self.program.score))

    @property
    def trained_shapes(self) -> Weights:
        weights = weights_of(self.program.network)
        return {name: weight for name, weight in weights.items() if name not in self.frozen}

    def start(self, weights: Weights, optimizer: optax.GradientTransformation) -> State:
        """The state before the first step. Training will use up `weights`."""
        weights = self.layout.place(weights)
        shardings = self.layout.shardings(jax.eval_shape(optimizer.init, weights))
        return State(weights, jax.jit(optimizer.init, out_shardings=shardings)(weights))

    def steps(
        self, state: State, optimizer: optax.GradientTransformation, seed: int, steps: range
    ) -> Iterator[Step]:
        compiled = None
        running: deque[tuple[int, Scalars]] = deque()
        with ExitStack() as memory:
            for step, batch in zip(steps, prefetched(self._batch, steps), strict=True):
                started = time.perf_counter()
                if compiled is None:
                    shapes = tuple(leaf.shape for leaf in jax.tree.leaves((state, batch)))
                    self.program, compiled = self.shared.once(
                        (self.program, optimizer, shapes), partial(self._compile, optimizer, state, batch)
                    )
                    # Only now, so that the compiler's memory is not kept too.
                    many_passes = self.job.whole_batch and self.program.microbatches > 1
                    memory.enter_context(runtime.reusing_memory(many_passes))
                compile_seconds = time.perf_counter() - started
                state, scalars = compiled(state, self.frozen, batch, np.uint32(seed), np.uint32(step))
                running.append((step + 1, scalars))
                # Looking at an earlier step bounds the queue and finds divergence while the device works on.
                if len(running) > _STEPS_AHEAD:
                    require_finite(*running.popleft())
                yield Step(step + 1, state, scalars, compile_seconds)
        for unchecked in running:
            require_finite(*unchecked)

    def _batch(self, step: int) -> Batch:
        return self.layout.shard(self.job.rows, partial(self.job.batch, step))

    def _compile(
        self, optimizer: optax.GradientTransformation, state: State, batch: Batch
    ) -> tuple[Program, Any]:
        """The microbatches come from an estimate. If the compiled step does not fit, they double."""
        memory, most = runtime.hardware().memory, divide_up(self.job.rows, self.layout.mesh.size)
        while True:
            try:
                compiled = self.program.trace(optimizer, state, self.frozen, batch).lower().compile()
                fits = runtime.bytes_needed(compiled) < memory
            except jax.errors.JaxRuntimeError as error:
                if "RESOURCE_EXHAUSTED" not in str(error):
                    raise
                fits = False
            if all(hosts.exchange(fits)):
                return self.program, compiled
            require(
                self.program.microbatches < most,
                f"not even one row at a time fits in a device's {memory / 1e9:,.1f} GB. "
                "Try --remat on, a larger --fsdp, or a smaller shape or length.",
            )
            self.program = replace(self.program, microbatches=min(2 * self.program.microbatches, most))
            log.info("The step does not fit in memory. Trying %d microbatches.", self.program.microbatches)

    @cached_property
    def _diagnostics(self) -> Diagnostics:
        return self.shared.once((self.program, Diagnostics), lambda: Diagnostics(self.program))

    def diagnose(self, weights: Weights, steps: range) -> dict[str, Any]:
        """The activations on the batches of the first few of `steps`."""
        return self._diagnostics(weights | self.frozen, map(self._batch, steps[:_MOST_DIAGNOSED_STEPS]))

    def score(self, weights: Weights, rows: int, build: Callable[[np.ndarray], Batch]) -> dict[str, float]:
        """The mean of each metric over the targets of the rows that `build` makes from their numbers."""
        size, tallies = min(self.job.rows, rows), []

        def load(first: int) -> Batch:
            # A short last batch is padded to the first one's shape, so it is not compiled anew.
            return self.layout.shard(min(size, rows - first), lambda own: build(first + own), size)

        for batch in map(load, range(0, rows, size)):
            tallies.append(self._score(weights | self.frozen, batch))
            if len(tallies) > _STEPS_AHEAD:
                tallies[-1 - _STEPS_AHEAD] = jax.device_get(tallies[-1 - _STEPS_AHEAD])
        totals = {name: np.array([tally[name] for tally in tallies], float).sum(0) for name in tallies[0]}
        return {name: float(total / count) for name, (total, count) in totals.items() if count}


def require_finite(step: int, scalars: dict[str, Any]) -> None:
    if not np.isfinite(list(jax.device_get(scalars).values())).all():
        raise Diverged(step)


def prefetched(load: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """`map`, working a little ahead."""
    items = iter(items)
    first = list(islice(items, 2))
    if len(first) < 2:  # A thread would take longer to start than one text takes to predict.
        yield from map(load, first)
        return
    # A thread, not a process: forking after JAX has started can deadlock.
    pool = ThreadPoolExecutor(1, "bertjax-batches")
    queue: deque[Future[Any]] = deque()
    for item in chain(first, items):
        queue.append(pool.submit(load, item))
        if len(queue) > _STEPS_AHEAD:
            yield queue.popleft().result()
    while queue:
        yield queue.popleft().result()
