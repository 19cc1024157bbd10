"""Sample efficiency: the steps that the baseline needs to reach a success rate, over the steps that an arm needs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from verifier_rl.experiments.reporting.estimates import Indices, interval
from verifier_rl.rewards.scoring.evidence import Floats


@dataclass(frozen=True)
class Curves:
    """One arm's success rate at each evaluation, for each seed."""

    steps: Floats
    success: Floats
    """[seeds, evaluations]."""
    overhead: float = 0.0
    """Env steps spent before training, on fitting the verifier."""

    def reach(self, target: float, seeds: Indices | slice = slice(None)) -> float | None:
        """Where the seeds' mean first reaches the target, between evaluations in a straight line. None if never."""
        mean = self.success[seeds].mean(axis=0)
        above = np.flatnonzero(mean >= target - 1e-12)
        if not len(above):
            return None
        first = above[0]
        if first == 0:
            return float(self.steps[0])
        span = slice(first - 1, first + 1)
        return float(np.interp(target, mean[span], self.steps[span])) + self.overhead

    def area(self) -> float:
        """The area under the seeds' mean curve, as a share of the most that it could be."""
        return float(np.trapezoid(self.success.mean(axis=0), self.steps) / self.steps[-1])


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
    return *_mean_ratio(baseline, arm, used), used


def efficiency_at_least(
    baseline: Curves, arm: Curves, targets: Sequence[float]
) -> tuple[float | None, list[float] | None]:
    """The mean ratio and its interval over every target that neither meets at the start.

    A baseline that misses a target is taken to reach it at the end of its budget, and an arm that misses it scores 0.
    """
    return _mean_ratio(
        baseline, arm, [target for target in targets if baseline.reach(target) != 0 != arm.reach(target)]
    )


def _mean_ratio(baseline: Curves, arm: Curves, used: Sequence[float]) -> tuple[float | None, list[float] | None]:
    def ratio(baseline_seeds: Indices | slice = slice(None), arm_seeds: Indices | slice = slice(None)) -> float:
        ratios = []
        for target in used:
            baseline_steps, arm_steps = baseline.reach(target, baseline_seeds), arm.reach(target, arm_seeds)
            if baseline_steps is None:
                baseline_steps = baseline.steps[-1]
            if arm_steps is None:
                ratios.append(float(arm is baseline))
            elif arm_steps != 0:
                ratios.append(baseline_steps / arm_steps)
        return float(np.mean(ratios)) if ratios else np.nan

    if not used:
        return None, None
    seeds = [np.arange(len(curves.success)) for curves in (baseline, arm)]
    if arm is baseline or min(map(len, seeds)) < 2:
        return ratio(), None
    return ratio(), interval(seeds, ratio)
