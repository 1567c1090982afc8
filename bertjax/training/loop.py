"""The one loop: a generator of steps that keeps the devices busy and leaves the rest to its consumer."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import nnx

from bertjax import runtime
from bertjax.batch import Batch
from bertjax.errors import UsageError
from bertjax.training.sharding import Layout
from bertjax.training.step import Scalars, State, score_step, train_step
from bertjax.training.task import Task
from bertjax.weights import Weights

_STEPS_AHEAD = 2


class Diverged(UsageError):
    def __init__(self, step: int) -> None:
        super().__init__(
            f"training diverged at step {step}: the loss or the weights are no longer finite. Earlier "
            "checkpoints are intact. Start again in another --out, with a lower --lr or a longer warm-up."
        )


class Step(NamedTuple):
    number: int
    """Steps taken, this one included."""
    state: State
    """Valid until the next step is asked for, which reuses its memory."""
    scalars: Scalars
    """Still being computed: reading them waits for the device."""
    tokens: int
    """Not counting padding."""
    compile_seconds: float


class Trainer:
    """Trains and scores `network`, which may be abstract, on a task."""

    def __init__(self, network: nnx.Module, task: Task, layout: Layout) -> None:
        self.network = network
        self.task = task
        self.layout = layout
        self._score = jax.jit(partial(score_step, network, task.measure))

    def start(self, weights: Weights, optimizer: optax.GradientTransformation) -> State:
        """The state before the first step. Training will use up `weights`."""
        weights = self.layout.replicate(weights)
        return State(weights, jax.jit(optimizer.init, out_shardings=self.layout.replicated)(weights))

    def steps(
        self, state: State, optimizer: optax.GradientTransformation, seed: int, steps: range
    ) -> Iterator[Step]:
        step_function = jax.jit(
            partial(train_step, self.network, self.task.measure, optimizer),
            donate_argnums=0,
            out_shardings=self.layout.replicated,
        )
        compiled: dict[Any, Any] = {}
        running: deque[tuple[int, Scalars]] = deque()
        with ExitStack() as memory:
            for step, (batch, tokens) in zip(steps, prefetched(self._load, steps), strict=True):
                arguments = state, batch, np.uint32(seed), np.uint32(step)
                shapes, started = tuple(each.shape for each in jax.tree.leaves(batch)), time.perf_counter()
                if shapes not in compiled:
                    compiled[shapes] = step_function.lower(*arguments).compile()
                    # Only now, so that the compiler's memory is not kept too.
                    memory.enter_context(runtime.reusing_memory())
                compile_seconds = time.perf_counter() - started
                state, scalars = compiled[shapes](*arguments)
                running.append((step + 1, scalars))
                # Looking at an earlier step bounds the queue and finds divergence while the device works on.
                if len(running) > _STEPS_AHEAD:
                    require_finite(*running.popleft())
                yield Step(step + 1, state, scalars, tokens, compile_seconds)
        for each in running:
            require_finite(*each)

    def _load(self, step: int) -> tuple[Batch, int]:
        batch = self.task.batch(step)
        return self.layout.shard(batch), int(np.count_nonzero(batch.inputs.sequence_ids))

    def score(self, weights: Weights, batches: Iterable[Batch]) -> dict[str, float]:
        """The mean of each metric over the batches' targets, each counted once."""
        rows, tallies = 0, []
        for batch in batches:
            # A short last batch is padded to the first one's shape, so it is not compiled anew.
            rows = rows or np.shape(batch.inputs.token_ids)[0]
            tallies.append(self._score(weights, self.layout.shard(batch, rows)))
            if len(tallies) > _STEPS_AHEAD:
                tallies[-1 - _STEPS_AHEAD] = jax.device_get(tallies[-1 - _STEPS_AHEAD])
        totals = {name: np.array([each[name] for each in tallies], float).sum(0) for name in tallies[0]}
        return {name: float(total / count) for name, (total, count) in totals.items() if count}


def require_finite(step: int, scalars: dict[str, Any]) -> None:
    if not np.isfinite(list(jax.device_get(scalars).values())).all():
        raise Diverged(step)


def prefetched(load: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """`map`, working a little ahead."""
    # A thread, not a process: forking after JAX has started can deadlock.
    pool = ThreadPoolExecutor(1, "bertjax-batches")
    queue: deque[Future[Any]] = deque()
    for item in items:
        queue.append(pool.submit(load, item))
        if len(queue) > _STEPS_AHEAD:
            yield queue.popleft().result()
    while queue:
        yield queue.popleft().result()
