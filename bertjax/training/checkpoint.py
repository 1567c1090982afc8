"""Checkpoints, written by orbax in the background. One counts only once it is whole."""

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils.epath import Path

from bertjax.errors import UsageError, require
from bertjax.messages import log
from bertjax.system import hosts
from bertjax.system.files import is_local, read_json
from bertjax.training.quiet import quietly

Scores = dict[str, float]
Parts = dict[str, Any]
"""Fields of `State` by name."""


class Best(NamedTuple):
    """The step that has scored highest so far."""

    step: int
    scores: Scores


def _checkpoints(run: Path) -> Path:
    # orbax refuses relative paths.
    return (Path(os.path.abspath(run)) if is_local(run) else run) / "checkpoints"


def _steps(run: Path) -> list[int]:
    return sorted(ocp.step.checkpoint_steps(_checkpoints(run)))


def latest_step(run: Path) -> int:
    """0 if nothing has been saved."""
    return max(_steps(run), default=0)


def discard(run: Path) -> None:
    _checkpoints(run).rmtree(missing_ok=True)


def _reason(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return re.sub(r" \[\w[\w ]*=.*", "", (str(error).strip() or repr(error)).splitlines()[0])[:300]


@contextmanager
def _reading(run: Path, step: int) -> Iterator[Path]:
    folder = _checkpoints(run) / str(step)
    try:
        with quietly():
            yield folder
    except Exception as error:  # orbax raises plain Exception for unreadable arrays.
        raise UsageError(f"{folder} is damaged ({_reason(error)}).") from error


def best_of(run: Path, step: int) -> Best | None:
    """As of that checkpoint."""
    with _reading(run, step) as folder:
        best = read_json(folder / "note" / "metadata")["best"]
        return best and Best(*best)


def _checksum(tree: Any) -> int:
    """The sum of all bits, which no division among devices changes. orbax would not notice a changed byte."""

    arrays = jax.tree.leaves(tree)
    # On one CPU there is nothing to copy, and then nothing to compile.
    here = jax.default_backend() == "cpu" and all(array.is_fully_addressable for array in arrays)
    sums = _bit_sums(map(np.asarray, arrays)) if here else jax.device_get(jax.jit(_bit_sums)(arrays))
    return sum(map(int, sums)) % 2**32


def _bit_sums(arrays: Iterable[Any]) -> list[Any]:
    return [array.view(np.uint32).sum(dtype=np.uint32) for array in arrays]


def _read(run: Path, step: int, like: Parts) -> Parts:
    # Reading needs no barrier, and with one a host could not load a model by itself.
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(me, {me}, f"host_{me}")
    with _reading(run, step) as folder:
        handler = ocp.StandardCheckpointHandler(multiprocessing_options=alone)
        return {
            name: handler.restore(folder / name, args=ocp.args.StandardRestore(like[name])) for name in like
        }


def _verified(run: Path, step: int, parts: Parts) -> Parts:
    found = {name: _checksum(part) for name, part in parts.items()}
    with _reading(run, step) as folder:
        stored = read_json(folder / "note" / "metadata")["checksums"]
        require(found.items() <= stored.items(), "its numbers are not those that were saved")
    return parts


def restore(run: Path, step: int, like: Parts) -> Parts:
    """In the shapes and shardings of `like`, whichever devices saved them."""
    return _verified(run, step, _read(run, step, like))


def resume(run: Path, like: Callable[[int], Parts]) -> tuple[int, Parts]:
    """On all hosts: the newest sound checkpoint, or (0, {}) if there is none at all.

    Damaged ones are set aside only once an older one has been read, since else the fault may lie elsewhere.
    """
    faults: dict[int, UsageError] = {}
    # Step 0 holds only the weights of a starting model that may stay the best.
    steps = hosts.on_first(lambda: [step for step in _steps(run) if step])
    for step in reversed(steps):
        try:
            parts = hosts.together(partial(_read, run, step, like(step)))
            hosts.together(partial(_verified, run, step, parts))
        except UsageError as error:
            faults[step] = error
        else:
            hosts.on_first(lambda: _set_aside(run, faults))
            return step, parts
    if faults:
        raise UsageError(
            f"{faults[max(faults)]} No earlier checkpoint can be read. To start again, use another --out."
        )
    return 0, {}


def _set_aside(run: Path, faults: dict[int, UsageError]) -> None:
    for step, error in faults.items():
        aside = _checkpoints(run).with_name(f"damaged-{step}-{int(time.time())}")
        (_checkpoints(run) / str(step)).rename(aside)
        log.warning("%s It is now %s, and the one before it is used.", error, aside)


class Saver:
    """Keeps the newest few checkpoints and their best steps. One goes only when a newer one is whole.

    orbax's CheckpointManager takes about as long (50 ms for a small save), but chooses what to delete before
    it writes. Here the notes on disk decide, so a damaged or set-aside step never costs the best one.
    """

    def __init__(self, run: Path, keep: int) -> None:
        self._run, self.keep = run, keep
        self._step = 0
        hosts.on_first(self._clear_unfinished)
        self._writer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())

    def _clear_unfinished(self) -> None:
        folder, whole = _checkpoints(self._run), set(map(str, _steps(self._run)))
        for child in folder.iterdir() if folder.exists() else ():
            if re.fullmatch(r"\d+(\.orbax-checkpoint-tmp.*)?", child.name) and child.name not in whole:
                child.rmtree()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise UsageError(
                f"step {self._step} could not be saved in {self._run} ({_reason(error)}). Earlier "
                "checkpoints are intact. If the disk is full, make room. The same command then resumes."
            ) from error

    def save(self, step: int, parts: Parts, best: Best | None) -> None:
        """Returns once the arrays are copied; the files are written while training goes on."""
        self.wait()
        self._step = step
        note = {"checksums": {name: _checksum(part) for name, part in parts.items()}, "best": best}
        items: dict[str, Any] = {name: ocp.args.StandardSave(part) for name, part in parts.items()}
        with self._writing():
            self._writer.save(
                _checkpoints(self._run) / str(step), ocp.args.Composite(note=ocp.args.JsonSave(note), **items)
            )

    def check(self) -> None:
        """Raises if the last save has failed by now."""
        with self._writing():
            self._writer.check_for_errors()

    def wait(self) -> None:
        with self._writing():
            self._writer.wait_until_finished()
        if self._step and hosts.is_first():
            self._prune()

    def _prune(self) -> None:
        steps = _steps(self._run)
        kept = set(steps[-self.keep :])
        try:
            kept |= {best.step for step in kept if (best := best_of(self._run, step))}
        except UsageError:  # The fault may pass, and any checkpoint may be the best one.
            return
        for step in set(steps) - kept:
            (_checkpoints(self._run) / str(step)).rmtree()


@contextmanager
def saving(run: Path, keep: int) -> Iterator[Saver]:
    """However the block ends, the last checkpoint is finished first."""
    with quietly():
        saver = Saver(run, keep)
        try:
            yield saver
        finally:
            saver.wait()
