"""Jobs done by other processes, with the results in order."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from bertjax.errors import UsageError

_ONE_THREAD = {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu"}
_work: Callable[[Any], Any]


def cores() -> int:
    """Those that this process may use, within a container's or a Slurm job's limits."""
    import loky

    return loky.cpu_count()


def in_workers[Job, Result](
    work: Callable[[Job], Result], jobs: Iterable[Job], workers: int
) -> Iterator[Result]:
    """Each worker gets `work` once, so that it can keep a cache. Only a few jobs are held at a time."""
    if workers == 1:
        yield from map(work, jobs)
        return
    # Not multiprocessing: a fork can deadlock JAX, and its other ways run the user's script again.
    import loky

    pool = loky.ProcessPoolExecutor(
        workers, initializer=_start, initargs=(work, os.getpid()), env=_ONE_THREAD
    )
    waiting: deque[Any] = deque()
    try:
        for job in jobs:
            waiting.append(pool.submit(_do, job))
            if len(waiting) > 3 * workers:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    except loky.BrokenProcessPool:
        raise UsageError(
            "a worker was killed, perhaps for lack of memory. To go on, run the command again, with "
            f"--workers below {workers}."
        ) from None
    finally:
        pool.shutdown(kill_workers=True)


def _start(work: Callable[[Any], Any], parent: int) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _do(job: Any) -> Any:
    return _work(job)
