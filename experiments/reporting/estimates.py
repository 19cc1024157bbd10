"""Estimates with bootstrap intervals, and the checks that an audit makes of them."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypedDict

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy.stats import bootstrap

from verifier_rl.rewards.errors import VerifierError
from verifier_rl.rewards.metrics import mean_or_none

type Indices = NDArray[np.intp]


class Estimate(TypedDict):
    """A statistic of `n` units, with its 95% interval. Either is None where the data cannot give it."""

    value: float | None
    ci95: list[float] | None
    n: int


def estimate[T](units: Sequence[T], statistic: Callable[..., float | None] = mean_or_none) -> Estimate:
    """The statistic, with a percentile interval from resampling whole units: rollouts, problems or seeds."""
    value = statistic(list(units)) if len(units) else None
    if value is None or len(units) < 2:
        return {"value": value, "ci95": None, "n": len(units)}

    def resampled(indices: Indices) -> float:
        result = statistic([units[index] for index in indices])
        return np.nan if result is None else result

    return {"value": value, "ci95": interval([np.arange(len(units))], resampled), "n": len(units)}


def interval(samples: Sequence[Indices], statistic: Callable[..., float]) -> list[float]:
    """The 95% percentile interval, with each sample resampled on its own. Resamples that give NaN are dropped."""
    with warnings.catch_warnings(action="ignore"):
        draws = bootstrap(samples, statistic, n_resamples=1000, vectorized=False, method="percentile", rng=0)
    return list(np.nanpercentile(draws.bootstrap_distribution, [2.5, 97.5]).tolist())


@dataclass(frozen=True)
class Check:
    """One requirement of an audit, and whether the verifier met it."""

    name: str
    measured: Estimate | str
    needed: str
    passed: bool | None
    """None where the data cannot tell."""


def at_least(name: str, measured: Estimate, bound: float) -> Check:
    """Check that the estimate's value reaches `bound`."""
    value = measured["value"]
    return Check(name, measured, f"at least {bound:.2g}", None if value is None else value >= bound)


def below(name: str, measured: Estimate, bound: float) -> Check:
    """Check that the estimate's value stays under `bound`."""
    value = measured["value"]
    return Check(name, measured, f"below {bound:.2g}", None if value is None else value < bound)


@dataclass
class Findings:
    """What an audit has found so far. Each figure comes with its description."""

    metrics: dict[str, Estimate] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    figures: list[tuple[Figure, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def keep_readable[T, R](
        self, items: Sequence[T], results: Sequence[R | VerifierError], kind: str = "scores"
    ) -> list[tuple[T, R]]:
        """The items that got a result. The others are counted, and more than one in twenty fails the audit."""
        errors = [result for result in results if isinstance(result, VerifierError)]
        share = estimate([float(not isinstance(result, VerifierError)) for result in results])
        self.checks.append(at_least(f"Its {kind} can be read", share, 0.95))
        if errors:
            self.notes.append(f"{len(errors)} of {len(results)} could not be scored: {errors[0]}")
        pairs = zip(items, results, strict=True)
        return [(item, result) for item, result in pairs if not isinstance(result, VerifierError)]
