"""The numbers of a comparison, from its run records alone."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import numpy as np

from verifier_rl.experiments.compare.efficiency import Curves, efficiency, efficiency_at_least, passed_through
from verifier_rl.experiments.compare.layout import FAILURE, FORMAT_VERSION, PLAN, run_folder
from verifier_rl.experiments.reporting.estimates import estimate
from verifier_rl.experiments.reporting.page import show
from verifier_rl.experiments.runs import records
from verifier_rl.rewards.metrics import mean_or_none
from verifier_rl.rewards.storage import read_json

BASELINE = "sparse"
LABELS = {
    "oracle": "oracle (ground truth)",
    "dense": "dense (hand-written)",
    "pixels": "pixels (control)",
    "clock": "clock (control)",
    "random": "random (control)",
}


class ArmSummary(TypedDict):
    """One arm's results over its finished seeds. A figure is None where they cannot give it."""

    seeds: list[int]
    efficiency_ratio: float | None
    ci95: list[float] | None
    efficiency_at_least: float | None
    efficiency_at_least_ci95: list[float] | None
    targets_used: list[float]
    steps_to_target: list[float | None]
    fit_steps: float | None
    final_success: float | None
    final_success_ci95: list[float] | None
    area_under_curve: float | None
    seconds: float | None
    verifier_usage: dict[str, float | None]
    failed_seeds: dict[str, str]


class Summary(TypedDict):
    """What `summary.json` holds."""

    format_version: int
    baseline: str
    targets: list[float]
    arms: dict[str, ArmSummary]
    mujoco: list[str]


@dataclass(frozen=True)
class Arm:
    """The records of an arm's finished runs by seed, and why each other seed has none."""

    finished: dict[int, records.Record]
    failed: dict[str, str]


@dataclass(frozen=True)
class Comparison:
    """What a comparison's folder holds."""

    arms: dict[str, Arm]
    curves: dict[str, Curves]
    """Of each arm that has a finished run."""
    targets: list[float]
    on_robots: bool


def read_comparison(out: Path) -> Comparison:
    """Read the plan and the run records in `out`."""
    if not (out / PLAN).is_file():
        raise ValueError(f"{out} is not a comparison: it has no {PLAN}")
    plan = read_json(out / PLAN, FORMAT_VERSION)
    arms = {name: _read_arm(out, name, seeds) for name, seeds in plan["runs"].items()}
    curves = {name: _curves(list(arm.finished.values())) for name, arm in arms.items() if arm.finished}
    targets = plan["config"].get("targets") or []
    if not targets and BASELINE in curves:
        targets = passed_through(curves[BASELINE])
    return Comparison(arms, curves, targets, on_robots="evaluation_episodes" in plan["config"])


def summarise(comparison: Comparison) -> Summary:
    """Measure each arm against the baseline."""
    return {
        "format_version": FORMAT_VERSION,
        "baseline": BASELINE,
        "targets": comparison.targets,
        "arms": {name: _summarise_arm(comparison, name) for name in comparison.arms},
        "mujoco": _mujoco_versions(comparison) if comparison.on_robots else [],
    }


def table(summary: Summary) -> list[list[str]]:
    """The headline figures: a header, and a row for each arm."""
    rows = [["Arm", "Seeds", "Efficiency ratio", "Targets used", "At least", "Final success", "Area", "Seconds a run"]]
    for name, arm in summary["arms"].items():
        seeds = str(len(arm["seeds"]))
        if arm["failed_seeds"]:
            seeds += f", and {len(arm['failed_seeds'])} FAILED"
        ratio = show({"value": arm["efficiency_ratio"], "ci95": arm["ci95"]})
        bound = show({"value": arm["efficiency_at_least"], "ci95": arm["efficiency_at_least_ci95"]})
        final = show({"value": arm["final_success"], "ci95": arm["final_success_ci95"]})
        used = f"{len(arm['targets_used'])} of {len(summary['targets'])}"
        area, seconds = show(arm["area_under_curve"]), show(arm["seconds"])
        rows.append([LABELS.get(name, name), seeds, ratio, used, bound, final, area, seconds])
    return rows


def _read_arm(out: Path, name: str, seeds: list[int]) -> Arm:
    arm = Arm({}, {})
    for seed in seeds:
        folder = run_folder(out, name, seed)
        if records.is_complete(folder):
            arm.finished[seed] = records.read_record(folder)
        elif (folder / FAILURE).exists():
            arm.failed[str(seed)] = (folder / FAILURE).read_text(encoding="utf-8")
        else:
            arm.failed[str(seed)] = "It has not finished."
    return arm


def _mujoco_versions(comparison: Comparison) -> list[str]:
    runs = [run for arm in comparison.arms.values() for run in arm.finished.values()]
    versions = [stretch["versions"] for run in runs for stretch in records.stretches(run)]
    return sorted({packages["mujoco"] for packages in versions if "mujoco" in packages})


def _curves(runs: list[records.Record]) -> Curves:
    curves = [records.whole_curve(run) for run in runs]
    steps = [[step for step, _ in curve] for curve in curves]
    if any(other != steps[0] for other in steps):
        raise ValueError("The runs of one arm were evaluated at different steps")
    success = [[rate for _, rate in curve] for curve in curves]
    fit_steps = float(np.mean([run.get("fit_steps", 0) for run in runs]))
    return Curves(np.array(steps[0], float), np.array(success), fit_steps)


def _summarise_arm(comparison: Comparison, name: str) -> ArmSummary:
    arm, targets = comparison.arms[name], comparison.targets
    curves, baseline = comparison.curves.get(name), comparison.curves.get(BASELINE)
    ratio, interval, used = efficiency(baseline, curves, targets) if curves and baseline else (None, None, [])
    bound, bound_interval = efficiency_at_least(baseline, curves, targets) if curves and baseline else (None, None)
    final = estimate(curves.success[:, -1].tolist() if curves else [])
    usages = [run["usage"] for run in arm.finished.values()]
    counters = usages[0] if usages else ()
    return {
        "seeds": list(arm.finished),
        "efficiency_ratio": ratio,
        "ci95": interval,
        "efficiency_at_least": bound,
        "efficiency_at_least_ci95": bound_interval,
        "targets_used": used,
        "steps_to_target": [curves.reach(target) if curves else None for target in targets],
        "fit_steps": curves.overhead if curves else None,
        "final_success": final["value"],
        "final_success_ci95": final["ci95"],
        "area_under_curve": curves.area() if curves else None,
        "seconds": mean_or_none([run["seconds"] for run in arm.finished.values()]),
        "verifier_usage": {key: mean_or_none([usage.get(key, 0) for usage in usages]) for key in counters},
        "failed_seeds": arm.failed,
    }
