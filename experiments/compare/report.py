"""Write a comparison's report."""

import os
from pathlib import Path

from matplotlib.figure import Figure

from verifier_rl.experiments.compare.figures import learning_curves, sample_figure, score_beside_success
from verifier_rl.experiments.compare.layout import run_folder
from verifier_rl.experiments.compare.summary import Comparison, Summary, read_comparison, summarise, table
from verifier_rl.experiments.reporting.page import Page, show
from verifier_rl.experiments.runs.records import Record
from verifier_rl.rewards.progress.health import confusion
from verifier_rl.rewards.storage import write_json


def write_report(folder: str | os.PathLike[str]) -> Summary:
    """Write `summary.json`, `report.html` and the learning curves as PNG and SVG, and return the summary."""
    out = Path(folder)
    comparison = read_comparison(out)
    summary = summarise(comparison)
    write_json(out / "summary.json", summary)
    figure = learning_curves(comparison.curves, "env steps" if comparison.on_robots else "training steps")
    for suffix in ("png", "svg"):
        figure.savefig(out / f"curves.{suffix}", dpi=120)
    _page(out, summary, comparison, figure).write(out / "report.html")
    return summary


def _page(out: Path, summary: Summary, comparison: Comparison, curves: Figure) -> Page:
    page, arms = Page(f"Comparison: {out.resolve().name}"), summary["arms"]
    header, *rows = table(summary)
    page.table(header, rows)
    page.text(
        "The ratio is the steps that sparse needs over the steps that an arm needs, averaged over the targets that "
        "both reach. At least counts every target: one that sparse misses at its budget, and one that the arm misses "
        "as 0. Brackets hold 95% intervals from resampling seeds. Bands are one standard error."
    )
    for name, runs in comparison.arms.items():
        for number, run in runs.finished.items():
            if run["curve"] and (message := confusion(run["curve"][-1]["verifier"])):
                page.text(f"{name}, seed {number}: {message}")
    if len(summary["mujoco"]) > 1:
        page.text(f"These runs trained on MuJoCo {' and '.join(summary['mujoco'])}, whose contacts differ.")
    page.figure(curves, "Learning curves")
    for name, arm in arms.items():
        for seed, cause in arm["failed_seeds"].items():
            page.text(f"{name}, seed {seed}: failed, and is in none of these figures", "h2")
            page.text(cause, "pre")
    page.text("Steps to each target, with those spent on demonstrations", "h2")
    reached = [[name, *map(_steps_cell, arm["steps_to_target"])] for name, arm in arms.items() if arm["seeds"]]
    page.table(["Arm", *map(show, summary["targets"])], reached)
    page.text("The verifier's cost per run", "h2")
    costs = ("reads", "images", "prompt_tokens", "computed_tokens", "generated_tokens", "requests", "cost")
    page.table(
        ["Arm", *(name.replace("_", " ") for name in costs)],
        [[name, *map(arm["verifier_usage"].get, costs)] for name, arm in arms.items() if arm["verifier_usage"]],
    )
    verifier_runs = comparison.arms["verifier"].finished if "verifier" in comparison.arms else {}
    if health := score_beside_success(list(verifier_runs.values())):
        page.text("The verifier's score beside true success, a line per seed", "h2")
        page.figure(health, "The verifier's score beside true success")
    _add_samples(page, out, verifier_runs)
    return page


def _add_samples(page: Page, out: Path, runs: dict[int, Record]) -> None:
    for seed, run in list(runs.items())[:3]:
        figure = sample_figure(run_folder(out, "verifier", seed), run)
        texts = run.get("sample_completions", ())
        if figure or texts:
            page.text(f"The final policy of seed {seed}", "h2")
        if figure:
            page.figure(figure, "A rollout's frames over its progress curve")
        for prompt, completion in texts:
            page.text(f"{prompt.strip()}\n\n{completion}", "pre")


def _steps_cell(steps: float | None) -> float | str:
    if steps is None:
        return "never"
    return "at the start" if steps == 0 else steps
