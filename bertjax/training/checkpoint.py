"""Checkpoints, written by orbax in the background. One counts only once it is whole."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import orbax.checkpoint as ocp
from etils.epath import Path
from orbax.checkpoint import checkpoint_managers as policies

from bertjax.errors import UsageError
from bertjax.files import is_local, read_json

Scores = dict[str, float]


class Best(NamedTuple):
    """The step that has scored highest so far."""

    step: int
    scores: Scores


def _checkpoints(run: Path) -> Path:
    # orbax refuses relative paths.
    return (Path(os.path.abspath(run)) if is_local(run) else run) / "checkpoints"


def latest_step(run: Path) -> int:
    """0 if nothing has been saved."""
    folder = _checkpoints(run)
    return max(ocp.utils.checkpoint_steps(folder), default=0) if folder.exists() else 0


def best_of(run: Path) -> Best | None:
    """As of the latest checkpoint."""
    file = _checkpoints(run) / str(latest_step(run)) / "best" / "metadata"
    return Best(**read_json(file)) if file.exists() else None


def restore(run: Path, step: int, part: str, like: Any, sharding: jax.sharding.Sharding) -> Any:
    """A field of `State`, in the shapes of `like`, on whichever devices there are now."""
    target = jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=sharding), like)
    try:
        with ocp.StandardCheckpointer() as checkpointer:
            return checkpointer.restore(_checkpoints(run) / str(step) / part, target)
    except Exception as error:  # orbax raises plain Exception for unreadable arrays.
        reason = str(error).strip().splitlines()[0][:200]
        raise UsageError(
            f"{_checkpoints(run) / str(step)} is damaged ({reason}). "
            "Move it away to use the checkpoint before it."
        ) from error


@contextmanager
def saving(run: Path, newest: int) -> Iterator[Callable[[int, dict[str, Any], Best | None], None]]:
    """Gives a function that saves a step. Waits on the way out for the last checkpoint to be whole.

    The `newest` few are kept, and the best.
    """
    latest = policies.LatestN(newest)
    policy = policies.AnyPreservationPolicy([latest])
    options = ocp.CheckpointManagerOptions(preservation_policy=policy, cleanup_tmp_directories=True)
    with ocp.CheckpointManager(_checkpoints(run), options=options) as manager:

        def save(step: int, parts: dict[str, Any], best: Best | None) -> None:
            """Returns once the arrays are copied; the files are written while training goes on."""
            items: dict[str, Any] = {name: ocp.args.StandardSave(each) for name, each in parts.items()}
            if best:
                items["best"] = ocp.args.JsonSave(best._asdict())
                policy.policies = [latest, policies.CustomSteps([best.step])]
            manager.save(step, args=ocp.args.Composite(**items), force=True)

        yield save
