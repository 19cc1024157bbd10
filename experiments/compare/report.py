"""The summary, figures and page of a comparison, from its run records alone."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from verifier_rl.experiments.compare.efficiency import Curves, efficiency, passed_through
from verifier_rl.experiments.reporting.estimates import estimate
from verifier_rl.experiments.reporting.page import Page, filmstrip, show
from verifier_rl.experiments.runs import records
from verifier_rl.rewards.data.read_rollouts import read_rollouts
from verifier_rl.rewards.metrics import mean_or_none
from verifier_rl.rewards.storage import read_json, write_json

FORMAT_VERSION = 1
PLAN = "comparison.json"
FAILURE = "failure.txt"
BASELINE = "sparse"
_LABELS = {"oracle": "oracle (ground truth)", "clock": "clock (control)", "random": "random (control)"}

Records = dict[int, dict[str, Any]]


def run_folder(out: Path, arm: str, seed: int) -> Path:
    return out / arm / f"seed-{seed}"


def write_report(folder: str | os.PathLike[str]) -> dict[str, Any]:
    """Write `summary.json`, `report.html` and the learning curves as PNG and SVG, and return the summary."""
    out = Path(folder)
    if not (out / PLAN).is_file():
        raise ValueError(f"{out} is not a comparison: it has no {PLAN}")
    plan = read_json(out / PLAN, FORMAT_VERSION)
    finished, missing = {}, {}
    for arm, seeds in plan["runs"].items():
        finished[arm], missing[arm] = _read_arm(out, arm, seeds)
    curves = {arm: _curves(runs) for arm, runs in finished.items() if runs}
    baseline = curves.get(BASELINE)
    targets = plan["config"].get("targets") or (passed_through(baseline) if baseline else [])
    arms = {
        arm: _summarise(runs, curves.get(arm), baseline, targets) | {"failed_seeds": missing[arm]}
        for arm, runs in finished.items()
    }
    summary = {"format_version": FORMAT_VERSION, "baseline": BASELINE, "targets": targets, "arms": arms}
    summary["mujoco"] = _mujoco_versions(finished) if "env" in plan["config"] else []
    write_json(out / "summary.json", summary)
    figure = _learning_curves(curves, "env steps" if "env" in plan["config"] else "training steps")
    for suffix in ("png", "svg"):
        figure.savefig(out / f"curves.{suffix}", dpi=120)
    _page(out, summary, finished, figure).write(out / "report.html")
    return summary


def sample_figure(folder: Path, record: dict[str, Any]) -> Figure | None:
    if "sample_curve" not in record or not (folder / records.SAMPLE).exists():
        return None
    rollout = next(read_rollouts(folder / records.SAMPLE, None))
    return filmstrip(
        rollout.frames, record["sample_curve"], f"{'Success' if rollout.success else 'Failure'}: {rollout.task}"
    )


def table(summary: dict[str, Any]) -> list[list[Any]]:
    rows: list[list[Any]] = [
        ["Arm", "Seeds", "Efficiency ratio", "Targets used", "Final success", "Area", "Seconds a run"]
    ]
    for name, arm in summary["arms"].items():
        seeds = f"{len(arm['seeds'])}" + (f", and {len(arm['failed_seeds'])} FAILED" if arm["failed_seeds"] else "")
        ratio = {"value": arm["efficiency_ratio"], "ci95": arm["ci95"]}
        final = {"value": arm["final_success"], "ci95": arm["final_success_ci95"]}
        used = f"{len(arm['targets_used'])} of {len(summary['targets'])}"
        rows.append(
            [
                _LABELS.get(name, name),
                seeds,
                show(ratio),
                used,
                show(final),
                show(arm["area_under_curve"]),
                show(arm["seconds"]),
            ]
        )
    return rows


def _read_arm(out: Path, arm: str, seeds: list[int]) -> tuple[Records, dict[str, str]]:
    """The finished runs, and why each other one is not."""
    finished, missing = {}, {}
    for seed in seeds:
        path, failure = (run_folder(out, arm, seed) / name for name in (records.RECORD, FAILURE))
        if path.exists() and (record := read_json(path, records.FORMAT_VERSION))["complete"]:
            finished[seed] = record
        else:
            missing[str(seed)] = failure.read_text(encoding="utf-8") if failure.exists() else "It has not finished."
    return finished, missing


def _mujoco_versions(finished: dict[str, Records]) -> list[str]:
    stretches = [stretch for runs in finished.values() for run in runs.values() for stretch in records.stretches(run)]
    return sorted({stretch["versions"]["mujoco"] for stretch in stretches if "mujoco" in stretch["versions"]})


def _curves(runs: Records) -> Curves:
    steps, success = ([[point[key] for point in run["curve"]] for run in runs.values()] for key in ("step", "success"))
    if any(other != steps[0] for other in steps):
        raise ValueError("The runs of one arm were evaluated at different steps")
    return Curves(
        np.array(steps[0], float), np.array(success), float(np.mean([run.get("fit_steps", 0) for run in runs.values()]))
    )


def _summarise(runs: Records, curves: Curves | None, baseline: Curves | None, targets: list[float]) -> dict[str, Any]:
    ratio, interval, used = efficiency(baseline, curves, targets) if curves and baseline else (None, None, [])
    final = estimate(curves.success[:, -1].tolist() if curves else [])
    usages = [run["usage"] for run in runs.values()]
    return {
        "seeds": list(runs),
        "efficiency_ratio": ratio,
        "ci95": interval,
        "targets_used": used,
        "steps_to_target": [curves and curves.reach(target) for target in targets],
        "fit_steps": curves and curves.overhead,
        "final_success": final["value"],
        "final_success_ci95": final["ci95"],
        "area_under_curve": curves and float(np.trapezoid(curves.success.mean(0), curves.steps) / curves.steps[-1]),
        "seconds": mean_or_none([run["seconds"] for run in runs.values()]),
        "verifier_usage": {
            name: mean_or_none([x.get(name, 0) for x in usages]) for name in (usages[0] if usages else ())
        },
    }


def _learning_curves(curves: dict[str, Curves], unit: str) -> Figure:
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    for arm, data in curves.items():
        mean, count = data.success.mean(0), len(data.success)
        [line] = axes.plot(
            data.steps, mean, "-" if arm in (BASELINE, "verifier") else "--", label=_LABELS.get(arm, arm)
        )
        if count > 1:
            error = data.success.std(0, ddof=1) / count**0.5
            axes.fill_between(data.steps, mean - error, mean + error, color=line.get_color(), alpha=0.15, linewidth=0)
    axes.set(xlabel=unit, ylabel="success in evaluation", ylim=(-0.02, 1.02))
    axes.grid(alpha=0.3)
    if curves:
        axes.legend()
    return figure


def _score_beside_success(finished: dict[str, Records]) -> Figure | None:
    """The verifier's score rising while true success does not is the mark of reward hacking."""
    runs = finished.get("verifier", {}).values()
    figure = Figure(figsize=(7.5, 3), layout="constrained")
    axes = figure.subplots()
    for colour, label, keys in [
        ("C0", "true success", ("success", "correctness")),
        ("C1", "verifier's score", ("final_score", "score")),
    ]:
        for number, run in enumerate(runs):
            points = [
                (point["step"], point["verifier"][key])
                for point in run["curve"]
                for key in keys
                if key in point["verifier"]
            ]
            if points:
                axes.plot(
                    *zip(*points, strict=True), color=colour, marker=".", alpha=0.7, label=None if number else label
                )
    if not axes.lines:
        return None
    axes.set(xlabel="steps", ylabel="in recent training", ylim=(-0.02, 1.02))
    axes.legend()
    return figure


def _page(out: Path, summary: dict[str, Any], finished: dict[str, Records], curves: Figure) -> Page:
    page, arms = Page(f"Comparison: {out.resolve().name}"), summary["arms"]
    header, *rows = table(summary)
    page.table(header, rows)
    page.text(
        "The ratio is the steps that sparse needs over the steps that an arm needs, averaged over the targets that "
        "both reach. Brackets hold 95% intervals from resampling seeds. Bands are one standard error."
    )
    if len(summary["mujoco"]) > 1:
        page.text(f"These runs trained on MuJoCo {' and '.join(summary['mujoco'])}, whose contacts differ.")
    page.figure(curves, "Learning curves")
    for name, arm in arms.items():
        for seed, cause in arm["failed_seeds"].items():
            page.text(f"{name}, seed {seed}: failed, and is in none of these figures", "h2")
            page.text(cause, "pre")
    page.text("Steps to each target, with those spent on fitting the verifier", "h2")
    reached = [
        [name, *("never" if x is None else x or "at the start" for x in arm["steps_to_target"])]
        for name, arm in arms.items()
        if arm["seeds"]
    ]
    page.table(["Arm", *map(show, summary["targets"])], reached)
    page.text("The verifier's cost per run", "h2")
    costs = ("reads", "images", "prompt_tokens", "computed_tokens", "generated_tokens", "requests", "cost")
    page.table(
        ["Arm", *(name.replace("_", " ") for name in costs)],
        [[name, *map(arm["verifier_usage"].get, costs)] for name, arm in arms.items() if arm["verifier_usage"]],
    )
    if health := _score_beside_success(finished):
        page.text("The verifier's score beside true success, a line per seed", "h2")
        page.figure(health, "The verifier's score beside true success")
    _add_samples(page, out, finished.get("verifier", {}))
    return page


def _add_samples(page: Page, out: Path, runs: Records) -> None:
    for seed, run in list(runs.items())[:3]:
        figure, texts = sample_figure(run_folder(out, "verifier", seed), run), run.get("sample_completions", ())
        if figure or texts:
            page.text(f"The final policy of seed {seed}", "h2")
        if figure:
            page.figure(figure, "A rollout's frames over its progress curve")
        for prompt, completion in texts:
            page.text(f"{prompt.strip()}\n\n{completion}", "pre")
