"""Whether a difference between arms is more than the seeds' noise."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

CONFIDENCE = 0.95


class Difference(NamedTuple):
    difference: float
    low: float | None
    high: float | None
    """The ends of its confidence interval, which one seed does not give."""
    verdict: str


def paired_difference(
    arm: Sequence[float], baseline: Sequence[float], lower_is_better: bool | None
) -> Difference:
    """The mean of arm - baseline over seeds, with Student's t interval."""
    gaps = np.subtract(arm, baseline, dtype=float)
    mean = float(gaps.mean())
    if len(gaps) == 1:
        return Difference(mean, None, None, "one seed cannot tell")
    margin = float(stdtrit(len(gaps) - 1, (1 + CONFIDENCE) / 2) * gaps.std(ddof=1) / math.sqrt(len(gaps)))
    if abs(mean) <= margin:
        verdict = "no detectable difference"
    elif np.allclose(gaps, mean, 1e-9, 0):
        # As when an accuracy differs by one example on each seed: the spread is unknown, not zero.
        return Difference(mean, None, None, "the seeds show no spread to judge by")
    elif lower_is_better is None:
        verdict = "lower" if mean < 0 else "higher"
    else:
        verdict = "better" if (mean < 0) == lower_is_better else "worse"
    return Difference(mean, mean - margin, mean + margin, verdict)


def steps_to_reach(target: float, steps: Sequence[int], losses: Sequence[float]) -> float:
    """When the line through the scores first falls to `target`: inf if never, and -inf if it starts below."""
    after = next((n for n, loss in enumerate(losses) if loss <= target), None)
    if not after:
        return math.inf if after is None else -math.inf
    around = slice(after - 1, after + 1)
    return float(np.interp(target, losses[around][::-1], steps[around][::-1]))
