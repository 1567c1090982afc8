"""The benchmarks' official scores.

Not from scikit-learn and SciPy, whose imports take 0.9 s and 0.5 s: a small model's epoch. The tests compare.
"""

import re
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bertjax.data.finetuning.windows import UNSPACED

_PUNCTUATION = str.maketrans("", "", string.punctuation)


def _ratio(part: Any, whole: Any) -> float:
    """0 where a score is undefined, as when a model gives every example the same answer."""
    return float(part / whole) if whole else 0.0


def class_scores(
    truth: ArrayLike, guesses: ArrayLike, classes: int, positive: int | None
) -> dict[str, float]:
    """`f1` is that of the `positive` class, or else `macro_f1`: the mean over those that occur."""
    truth, guesses = np.asarray(truth), np.asarray(guesses)
    right, actual, said = (
        np.bincount(labels, minlength=classes).astype(float)
        for labels in (truth[truth == guesses], truth, guesses)
    )
    count, f1 = len(truth), 2 * right / np.maximum(actual + said, 1)
    macro = float(f1[actual + said > 0].mean())
    spread = np.sqrt((count**2 - said @ said) * (count**2 - actual @ actual))
    return {
        "accuracy": _ratio(right.sum(), count),
        "f1": macro if positive is None else float(f1[positive]),
        "macro_f1": macro,
        "matthews": _ratio(right.sum() * count - actual @ said, spread),
    }


def label_set_scores(truth: np.ndarray, guesses: np.ndarray) -> dict[str, float]:
    """From [examples, labels] of booleans. `macro_f1` is the mean over the labels that occur."""
    right, either = (truth & guesses).sum(0), truth.sum(0) + guesses.sum(0)
    f1 = 2 * right[either > 0] / either[either > 0]
    return {"macro_f1": _ratio(f1.sum(), len(f1)), "micro_f1": _ratio(2 * right.sum(), either.sum())}


def value_scores(truth: ArrayLike, guesses: ArrayLike) -> dict[str, float]:
    pair = np.array([truth, guesses], float)

    def correlation(a: np.ndarray, b: np.ndarray) -> float:
        return float(np.corrcoef(a, b)[0, 1]) if np.ptp(a) and np.ptp(b) else 0.0

    def ranks(values: np.ndarray) -> np.ndarray:
        _, group, sizes = np.unique(values, return_inverse=True, return_counts=True)
        return (sizes.cumsum() - sizes / 2)[group]

    return {
        "pearson": correlation(*pair),
        "spearman": correlation(*map(ranks, pair)),
        "rmse": float(np.sqrt(np.mean((pair[0] - pair[1]) ** 2))),
    }


def entity_scores(truth: set[Any], guesses: set[Any]) -> dict[str, float]:
    """As CoNLL scores them: an entity counts if its type and both its ends are right."""
    right = len(truth & guesses)
    return {
        "f1": _ratio(2 * right, len(truth) + len(guesses)),
        "precision": _ratio(right, len(guesses)),
        "recall": _ratio(right, len(truth)),
    }


def answer_scores(truth: Sequence[Sequence[str]], guesses: Sequence[str]) -> dict[str, float]:
    """SQuAD's, by version 2.0's rules if some question has no answer.

    Where most answers are in a script without spaces, F1 counts characters, as JSQuAD and JaQuAD do.
    """
    answers = [answer for accepted in truth for answer in accepted]
    by_character = 2 * sum(bool(re.search(f"[{UNSPACED}]", answer)) for answer in answers) > len(answers)
    version_2 = not all(truth)

    def words(answer: str) -> list[str]:
        found = re.sub(r"\b(a|an|the)\b", " ", answer.lower().translate(_PUNCTUATION)).split()
        return list("".join(found)) if by_character else found

    def f1(gold: list[str], guess: list[str]) -> float:
        if version_2 and not gold and not guess:
            return 1.0
        return _ratio(2 * (Counter(gold) & Counter(guess)).total(), len(gold) + len(guess))

    exact, overlap = [], []
    for accepted, guess in zip(truth, map(words, guesses), strict=True):
        golds = [gold for gold in map(words, accepted) if gold or not version_2] or [[]]
        exact.append(guess in golds)
        overlap.append(max(f1(gold, guess) for gold in golds))
    return {"f1": float(np.mean(overlap)), "exact_match": float(np.mean(exact))}
