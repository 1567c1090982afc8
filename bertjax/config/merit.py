"""Whether a score is better high or low, by its name."""

_LOWER = {"loss", "error", "perplexity", "rmse", "mse", "mae", "entropy", "kl", "divergence", "distance"}
_HIGHER = {"accuracy", "f1", "precision", "recall", "match", "matthews", "pearson", "spearman"}
_HIGHER |= {"ndcg", "mrr", "cosine"}


def lower_is_better(metric: str) -> bool | None:
    """By the last word of its name that says. None if none does."""
    words = [word for word in metric.lower().split("_") if word in _LOWER | _HIGHER]
    return words[-1] in _LOWER if words else None


def merit(metric: str, score: float) -> float:
    """The score, turned so that higher is better."""
    return -score if lower_is_better(metric) else score
