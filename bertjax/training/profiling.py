"""A JAX trace of a few steps."""

from collections.abc import Generator
from contextlib import ExitStack

import jax
from etils.epath import Path

from bertjax.messages import log
from bertjax.training.loop import Step

_SKIPPED, _TRACED = 5, 5


def profiled(steps: Generator[Step, None, None], numbers: range, folder: Path) -> Generator[Step, None, None]:
    """`steps`, some of which are traced once the first have warmed up. `folder` must be local."""
    traced = numbers[: _SKIPPED + _TRACED][-_TRACED:]
    with ExitStack() as trace:
        for number in numbers:
            if number == traced[0]:
                trace.enter_context(jax.profiler.trace(folder, create_perfetto_trace=True))
            step = next(steps)
            if number in (traced[0] - 1, traced[-1]):
                jax.block_until_ready(step.scalars)
            if number == traced[-1]:
                trace.close()
                log.info(
                    "Traced steps %d to %d, under tensorboard/plugins/profile.", traced[0] + 1, number + 1
                )
            yield step
    yield from steps
