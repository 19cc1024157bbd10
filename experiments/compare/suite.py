"""One report for a folder of comparisons, each on another task."""

from pathlib import Path
from typing import TypedDict

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from scipy.stats import gmean

from verifier_rl.experiments.compare.efficiency import efficiency_at_least
from verifier_rl.experiments.compare.figures import draw_curves
from verifier_rl.experiments.compare.layout import FORMAT_VERSION, PLAN
from verifier_rl.experiments.compare.summary import BASELINE, LABELS, Comparison, read_comparison
from verifier_rl.experiments.reporting.page import Page, show
from verifier_rl.rewards.storage import write_json

_COLUMNS = 4


class ArmOverTasks(TypedDict):
    """One arm's `efficiency_at_least` against one baseline."""

    by_task: dict[str, float]
    geometric_mean: float | None
    """0 if the arm reached no target on some task."""
    geometric_mean_where_it_learned: float | None


class SuiteSummary(TypedDict):
    """What the folder's `summary.json` holds."""

    format_version: int
    unlearned: list[str]
    """Tasks on which no arm reached a target. They are in no mean."""
    against: dict[str, dict[str, ArmOverTasks]]
    """For `sparse`, and for `dense` if it ran: each other arm."""


def is_suite(folder: Path) -> bool:
    """Whether the folder is no comparison, but holds some."""
    return not (folder / PLAN).exists() and any(folder.glob(f"*/{PLAN}"))


def write_suite_report(folder: Path) -> SuiteSummary:
    """Write `summary.json`, `report.html` and `curves.png`, and return the summary."""
    tasks = {plan.parent.name: read_comparison(plan.parent) for plan in sorted(folder.glob(f"*/{PLAN}"))}
    learned = {name: task for name, task in tasks.items() if _is_learned(task)}
    arms = list(dict.fromkeys(arm for task in tasks.values() for arm in task.curves))
    summary: SuiteSummary = {
        "format_version": FORMAT_VERSION,
        "unlearned": [name for name in tasks if name not in learned],
        "against": {
            baseline: {arm: _over_tasks(learned, baseline, arm) for arm in arms if arm != baseline}
            for baseline in (BASELINE, "dense")
            if baseline in arms
        },
    }
    write_json(folder / "summary.json", summary)
    figure = _grid(tasks, arms)
    figure.savefig(folder / "curves.png", dpi=100)
    page = Page(f"Comparisons: {folder.resolve().name}")
    for baseline in summary["against"]:
        header, *rows = suite_table(summary, baseline)
        page.table(header, rows)
    page.text(f"No arm learned: {', '.join(summary['unlearned']) or 'none'}. Each task's own report has its intervals.")
    page.figure(figure, "Learning curves of each task")
    page.write(folder / "report.html")
    return summary


def suite_table(summary: SuiteSummary, baseline: str) -> list[list[str]]:
    """A header, a row for each task, and the means."""
    arms = summary["against"][baseline]
    tasks = dict.fromkeys(task for arm in arms.values() for task in arm["by_task"])
    return [
        [f"At least, against {baseline}", *(LABELS.get(name, name) for name in arms)],
        *([task, *(show(arm["by_task"].get(task)) for arm in arms.values())] for task in tasks),
        ["Geometric mean", *(show(arm["geometric_mean"]) for arm in arms.values())],
        ["The same, without zeros", *(show(arm["geometric_mean_where_it_learned"]) for arm in arms.values())],
    ]


def _is_learned(task: Comparison) -> bool:
    return any(curves.reach(target) for curves in task.curves.values() for target in task.targets)


def _over_tasks(tasks: dict[str, Comparison], baseline: str, arm: str) -> ArmOverTasks:
    by_task = {}
    for name, task in tasks.items():
        if baseline in task.curves and arm in task.curves:
            ratio, _ = efficiency_at_least(task.curves[baseline], task.curves[arm], task.targets)
            if ratio is not None:
                by_task[name] = ratio
    positive = [ratio for ratio in by_task.values() if ratio]
    mean = float(gmean(positive)) if positive else None
    return {
        "by_task": by_task,
        "geometric_mean": 0.0 if len(positive) < len(by_task) else mean,
        "geometric_mean_where_it_learned": mean,
    }


def _grid(tasks: dict[str, Comparison], arms: list[str]) -> Figure:
    columns = min(_COLUMNS, len(tasks))
    rows = -(-len(tasks) // columns)
    figure = Figure(figsize=(max(7.5, 3 * columns), 2.4 * rows + 0.6), layout="constrained")
    lines: dict[object, Line2D] = {}
    for index, (name, task) in enumerate(tasks.items(), 1):
        axes = figure.add_subplot(rows, columns, index, title=name)
        draw_curves(axes, task.curves, arms)
        axes.ticklabel_format(axis="x", scilimits=(3, 3))
        lines |= {line.get_label(): line for line in axes.lines}
    figure.supxlabel("env steps" if all(task.on_robots for task in tasks.values()) else "training steps")
    figure.supylabel("success in evaluation")
    figure.legend(handles=list(lines.values()), loc="outside upper right", ncols=len(arms) or 1)
    return figure
