"""A JAX trace of a few steps."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager

import jax
from etils.epath import Path

from bertjax.messages import log
from bertjax.training.loop import Step

_SKIPPED, _TRACED = 5, 5


@contextmanager
def _tracing(folder: Path, steps: range) -> Iterator[None]:
    """A trace that cannot be written, as on a full disk, does not stop the run."""
    jax.profiler.start_trace(folder, create_perfetto_trace=True)
    try:
        yield
    finally:
        try:
            jax.profiler.stop_trace()
            log.info("Traced steps %d to %d, under tensorboard/plugins/profile.", steps[0] + 1, steps[-1] + 1)
        except (jax.errors.JaxRuntimeError, OSError) as error:
            log.warning("the trace could not be written: %s", error)


def profiled(steps: Generator[Step, None, None], numbers: range, folder: Path) -> Generator[Step, None, None]:
    """`steps`, some of which are traced once the first have warmed up. `folder` must be local."""
    traced = numbers[: _SKIPPED + _TRACED][-_TRACED:]
    with ExitStack() as trace:
        for number in numbers:
            if number == traced[0]:
                trace.enter_context(_tracing(folder, traced))
            step = next(steps)
            if number in (traced[0] - 1, traced[-1]):
                jax.block_until_ready(step.scalars)
            if number == traced[-1]:
                trace.close()
            yield step
    yield from steps
