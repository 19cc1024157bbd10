"""Sample efficiency: the steps that the baseline needs to reach a success rate, over the steps that an arm needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from verifier_rl.experiments.reporting.estimates import interval
from verifier_rl.rewards.scoring.evidence import Floats


@dataclass(frozen=True)
class Curves:
    steps: Floats
    success: Floats
    """[seeds, evaluations]."""
    overhead: float = 0.0
    """Env steps spent before training, on fitting the verifier."""

    def reach(self, target: float, seeds: Any = slice(None)) -> float | None:
        """Where the seeds' mean first reaches the target, between evaluations in a straight line. None if never."""
        mean = self.success[seeds].mean(axis=0)
        if not len(above := np.flatnonzero(mean >= target - 1e-12)):
            return None
        span = slice(max(0, above[0] - 1), above[0] + 1)
        return float(np.interp(target, mean[span], self.steps[span])) + (self.overhead if above[0] else 0)


def passed_through(baseline: Curves, count: int = 5) -> list[float]:
    """Targets spread evenly between the baseline's first and best success rates."""
    mean = baseline.success.mean(axis=0)
    return list(np.linspace(mean[0], mean.max(), count + 2)[1:-1].tolist()) if mean.max() > mean[0] else []


def efficiency(
    baseline: Curves, arm: Curves, targets: Sequence[float]
) -> tuple[float | None, list[float] | None, list[float]]:
    """The mean ratio, its 95% interval over seeds, and the targets used: those that both reach after the start.

    In a resample, an arm that misses a target scores 0 on it, and a baseline that misses it is taken to reach it at
    the end of its budget. Both err against the arm.
    """
    used = [target for target in targets if baseline.reach(target) and arm.reach(target)]

    def ratio(theirs: Any = slice(None), ours: Any = slice(None)) -> float:
        pairs = [(baseline.reach(target, theirs), arm.reach(target, ours)) for target in used]
        ratios = [
            0.0 if mine is None else (baseline.steps[-1] if base is None else base) / mine
            for base, mine in pairs
            if mine != 0
        ]
        return float(np.mean(ratios)) if ratios else np.nan

    if not used:
        return None, None, []
    seeds = [np.arange(len(curves.success)) for curves in (baseline, arm)]
    if arm is baseline or min(map(len, seeds)) < 2:
        return ratio(), None, used
    return ratio(), interval(seeds, ratio), used
