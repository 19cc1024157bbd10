"""Estimates with bootstrap intervals, and the checks that an audit makes of them."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np
from scipy.stats import bootstrap

from verifier_rl.rewards.metrics import mean_or_none


class Estimate(TypedDict):
    value: float | None
    ci95: list[float] | None
    n: int


def estimate[T](units: Sequence[T], statistic: Callable[[Any], float | None] = mean_or_none) -> Estimate:
    """The statistic, with a percentile interval from resampling whole units: rollouts, problems or seeds."""
    value = statistic(list(units)) if len(units) else None
    if value is None or len(units) < 2:
        return {"value": value, "ci95": None, "n": len(units)}

    def resampled(indices: Any) -> float:
        result = statistic([units[index] for index in indices])
        return np.nan if result is None else result

    return {"value": value, "ci95": interval([np.arange(len(units))], resampled), "n": len(units)}


def interval(samples: Sequence[Any], statistic: Callable[..., float]) -> list[float]:
    """The 95% percentile interval, with each sample resampled on its own. Resamples that give NaN are dropped."""
    with warnings.catch_warnings(action="ignore"):
        draws = bootstrap(samples, statistic, n_resamples=1000, vectorized=False, method="percentile", rng=0)
    return list(np.nanpercentile(draws.bootstrap_distribution, [2.5, 97.5]).tolist())


@dataclass(frozen=True)
class Check:
    name: str
    measured: Any
    needed: str
    passed: bool | None
    """None where the data cannot tell."""


def at_least(name: str, measured: Estimate, bound: float) -> Check:
    return Check(
        name, measured, f"at least {bound:.2g}", None if measured["value"] is None else measured["value"] >= bound
    )


def below(name: str, measured: Estimate, bound: float) -> Check:
    return Check(name, measured, f"below {bound:.2g}", None if measured["value"] is None else measured["value"] < bound)


@dataclass
class Findings:
    metrics: dict[str, Estimate] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    figures: list[tuple[Any, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def keep_readable[T](self, items: Sequence[T], results: Sequence[Any], kind: str = "scores") -> list[tuple[T, Any]]:
        """The items that got a result. The others are counted, and more than one in twenty fails the audit."""
        errors = [result for result in results if isinstance(result, Exception)]
        share = estimate([float(not isinstance(result, Exception)) for result in results])
        self.checks.append(at_least(f"Its {kind} can be read", share, 0.95))
        self.notes += [f"{len(errors)} of {len(results)} could not be scored: {errors[0]}"] if errors else []
        return [pair for pair in zip(items, results, strict=True) if not isinstance(pair[1], Exception)]
