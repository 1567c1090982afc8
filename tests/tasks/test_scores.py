import random

import numpy as np
import pytest
from scipy import stats
from seqeval.metrics import sequence_labeling
from sklearn import metrics

from bertjax.tasks.scores import answer_scores, class_scores, entity_scores, value_scores
from bertjax.tasks.tagging import runs_of


@pytest.mark.parametrize(("classes", "guessed"), [(2, 2), (2, 1), (5, 5), (5, 3)])
def test_class_scores_are_scikit_learns(classes, guessed):
    rng = np.random.default_rng(0)
    truth = rng.integers(min(classes, 4), size=300)
    guesses = np.where(rng.random(300) < 0.5, truth, rng.integers(classes, size=300)) % guessed
    assert class_scores(truth, guesses, classes, 1 if classes == 2 else None) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(truth, guesses),
            "f1": metrics.f1_score(truth, guesses, average="binary" if classes == 2 else "macro"),
            "macro_f1": metrics.f1_score(truth, guesses, average="macro"),
            "matthews": metrics.matthews_corrcoef(truth, guesses),
        }
    )


def test_correlations_are_scipys_with_ties_and_zero_where_undefined():
    truth, noise = np.random.default_rng(0).normal(size=(2, 200)).round(1)
    assert value_scores(truth, truth + noise) == pytest.approx(
        {
            "pearson": stats.pearsonr(truth, truth + noise)[0],
            "spearman": stats.spearmanr(truth, truth + noise)[0],
            "rmse": metrics.root_mean_squared_error(truth, truth + noise),
        }
    )
    assert value_scores([1, 2], [3, 3])["pearson"] == 0


@pytest.mark.parametrize("prefixes", ["BI", "BIES"])
def test_entity_scores_are_seqevals_even_on_malformed_tags(prefixes):
    rng, tags = random.Random(0), ["O", *(f"{a}-{b}" for a in prefixes for b in ("PER", "creative-work"))]
    sides = [[rng.choices(tags, k=6) for _ in range(300)] for _ in range(2)]
    found = [{(n, *entity) for n, tags in enumerate(side) for entity in runs_of(tags)} for side in sides]
    expected = {
        name: getattr(sequence_labeling, f"{name}_score")(*sides) for name in ("f1", "precision", "recall")
    }
    assert entity_scores(*found) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("accepted", "guess", "exact", "f1"),
    [
        (["the Denver Broncos"], "Denver  broncos.", 1, 1),
        (["Santa Clara", "Levi's Stadium in Santa Clara"], "levis stadium", 0, 4 / 7),
        (["cat cat dog"], "a cat, dog dog", 0, 2 / 3),
        (["theatre"], "atre", 0, 0),
        (["Paris"], "", 0, 0),
        ([], "", 1, 1),
        ([], "Paris", 0, 0),
        (["小笠原諸島"], "小笠原", 0, 0.75),
    ],
)
def test_answer_scores_follow_the_official_rules(accepted, guess, exact, f1):
    assert answer_scores([accepted], [guess]) == pytest.approx({"exact_match": exact, "f1": f1})
