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
from flax import nnx

from bertjax import hosts, runtime
from bertjax.batch import Batch
from bertjax.errors import UsageError, require
from bertjax.messages import log
from bertjax.reuse import reused
from bertjax.training.diagnostics import Diagnostics
from bertjax.training.sharding import Layout
from bertjax.training.step import Program, Scalars, State
from bertjax.training.task import Task
from bertjax.weights import Weights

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
    """Trains and scores `network`, which may be abstract, on a task."""

    def __init__(
        self, network: nnx.Module, task: Task, layout: Layout, passes: int = 1, kind: Hashable = None
    ) -> None:
        """In a study, trainers of one `kind` have one network and loss, and share what they compile."""
        self.task = task
        self.layout = layout
        self.program = reused((Program, kind or self), lambda: Program(network, task.measure, layout, passes))
        self._score = reused((self.program, "score"), lambda: jax.jit(self.program.score))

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
                    shapes = tuple(each.shape for each in jax.tree.leaves((state, batch)))
                    self.program, compiled = reused(
                        (self.program, optimizer, shapes), partial(self._compile, optimizer, state, batch)
                    )
                    # Only now, so that the compiler's memory is not kept too.
                    memory.enter_context(runtime.reusing_memory())
                compile_seconds = time.perf_counter() - started
                state, scalars = compiled(state, batch, np.uint32(seed), np.uint32(step))
                running.append((step + 1, scalars))
                # Looking at an earlier step bounds the queue and finds divergence while the device works on.
                if len(running) > _STEPS_AHEAD:
                    require_finite(*running.popleft())
                yield Step(step + 1, state, scalars, compile_seconds)
        for each in running:
            require_finite(*each)

    def _batch(self, step: int) -> Batch:
        return self.layout.shard(self.task.rows, partial(self.task.batch, step))

    def _compile(
        self, optimizer: optax.GradientTransformation, state: State, batch: Batch
    ) -> tuple[Program, Any]:
        """The passes come from an estimate. If the compiled step does not fit, they double."""
        memory, most = runtime.hardware().memory, -(-self.task.rows // self.layout.mesh.size)
        while True:
            try:
                compiled = self.program.trace(optimizer, state, batch).lower().compile()
                fits = runtime.bytes_needed(compiled) < memory
            except jax.errors.JaxRuntimeError as error:
                if "RESOURCE_EXHAUSTED" not in str(error):
                    raise
                fits = False
            if all(hosts.exchange(fits)):
                return self.program, compiled
            require(
                self.program.passes < most,
                f"not even one row at a time fits in a device's {memory / 1e9:,.1f} GB. "
                "Try --remat on, a larger --fsdp, or a smaller shape or length.",
            )
            self.program = replace(self.program, passes=min(2 * self.program.passes, most))
            log.info("The step does not fit in memory. Trying %d passes.", self.program.passes)

    @cached_property
    def _diagnostics(self) -> Diagnostics:
        return reused((self.program, Diagnostics), lambda: Diagnostics(self.program))

    def diagnose(self, weights: Weights, steps: range) -> dict[str, Any]:
        """The activations on the batches of the first few of `steps`."""
        return self._diagnostics(weights, map(self._batch, steps[:_MOST_DIAGNOSED_STEPS]))

    def score(self, weights: Weights, rows: int, build: Callable[[np.ndarray], Batch]) -> dict[str, float]:
        """The mean of each metric over the targets of the rows that `build` makes from their numbers."""
        size, tallies = min(self.task.rows, rows), []

        def load(first: int) -> Batch:
            # A short last batch is padded to the first one's shape, so it is not compiled anew.
            return self.layout.shard(min(size, rows - first), lambda own: build(first + own), size)

        for batch in map(load, range(0, rows, size)):
            tallies.append(self._score(weights, batch))
            if len(tallies) > _STEPS_AHEAD:
                tallies[-1 - _STEPS_AHEAD] = jax.device_get(tallies[-1 - _STEPS_AHEAD])
        totals = {name: np.array([each[name] for each in tallies], float).sum(0) for name in tallies[0]}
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
