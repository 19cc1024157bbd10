"""Measures of a verifier's signal. Each is None where the data cannot define it."""

import numpy as np
from numpy.typing import ArrayLike


def correlation(x: ArrayLike, y: ArrayLike) -> float | None:
    """Pearson's correlation, or None if either side is constant."""
    a, b = np.asarray(x, float), np.asarray(y, float)
    return float(np.corrcoef(a, b)[0, 1]) if len(a) > 1 and np.ptp(a) and np.ptp(b) else None


def voc(curve: ArrayLike) -> float:
    """Value-order correlation: Spearman's correlation between time and progress. A flat curve has 0."""
    from scipy.stats import rankdata

    ranks = rankdata(curve)
    return correlation(np.arange(len(ranks)), ranks) or 0.0


def auroc(scores: ArrayLike, good: ArrayLike) -> float | None:
    """The share of (good, bad) pairs that the scores put in order. A tie counts half."""
    values, labels = np.asarray(scores, float), np.asarray(good, bool)
    if labels.all() or not labels.any():
        return None
    bad = np.sort(values[~labels])
    below = np.searchsorted(bad, values[labels], "left") + np.searchsorted(bad, values[labels], "right")
    return float(below.mean() / (2 * len(bad)))


def mean_or_none(values: ArrayLike) -> float | None:
    """The mean, or None of no values."""
    array = np.asarray(values, float)
    return float(array.mean()) if array.size else None
