"""The steps between two records: their means and their speed."""

import time

import jax
import numpy as np

from bertjax.training.loop import Diverged, Step, require_finite
from bertjax.training.reporting.metrics import Record
from bertjax.training.step import Scalars


class Meter:
    """Its clock leaves out compiling, scoring and saving."""

    def __init__(self, earlier: list[Record], loss_limit: float) -> None:
        last = earlier[-1] if earlier else {}
        self._tokens: int = last.get("tokens", 0)
        self._seconds: float = last.get("seconds", 0.0)
        self._loss_limit = loss_limit
        self._scalars: list[Scalars] = []
        self.restart_clock()

    def restart_clock(self) -> None:
        self._started = time.perf_counter()

    def add(self, step: Step) -> None:
        self._scalars.append(step.scalars)
        self._started += step.compile_seconds

    def close(self, step: int, mfu_per_token: float | None) -> tuple[Record, float]:
        """Waits for the device. Returns the means over the steps, and the seconds that each took."""
        scalars, self._scalars = jax.device_get(self._scalars), []
        seconds = time.perf_counter() - self._started
        tokens = sum(int(scalar.pop("tokens")) for scalar in scalars)
        for number, scalar in enumerate(scalars, step + 1 - len(scalars)):
            require_finite(number, scalar)
        means = {f"train_{name}": float(np.mean([scalar[name] for scalar in scalars])) for name in scalars[0]}
        if (loss := means["train_loss"]) > self._loss_limit:
            raise Diverged(step, f"its loss of {loss:.3g} is far worse than guessing")
        self._tokens += tokens
        self._seconds += seconds
        record = {
            "step": step,
            "train_loss": loss,
            **means,
            "tokens_per_second": tokens / seconds,
            **({"mfu": mfu_per_token * tokens / seconds} if mfu_per_token else {}),
            "tokens": self._tokens,
            "seconds": self._seconds,
        }
        return record, seconds / len(scalars)
