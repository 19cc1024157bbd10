"""The figures of a comparison."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from verifier_rl.experiments.compare.efficiency import Curves
from verifier_rl.experiments.compare.summary import BASELINE, LABELS
from verifier_rl.experiments.reporting.filmstrip import filmstrip
from verifier_rl.experiments.runs import records
from verifier_rl.rewards.data.read_rollouts import read_rollouts


def learning_curves(curves: dict[str, Curves], unit: str) -> Figure:
    """Plot each arm's mean success against steps, in a band of one standard error."""
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    draw_curves(axes, curves, list(curves))
    axes.set(xlabel=unit, ylabel="success in evaluation")
    if curves:
        axes.legend()
    return figure


def draw_curves(axes: Axes, curves: dict[str, Curves], order: list[str]) -> None:
    """Each arm gets the colour of its place in `order`. The steps of its demonstrations shift it to the right."""
    for arm, data in curves.items():
        steps, colour = data.steps + data.overhead, f"C{order.index(arm)}"
        mean, count = data.success.mean(0), len(data.success)
        style = "-" if arm in (BASELINE, "verifier") else "--"
        axes.plot(steps, mean, style, color=colour, label=LABELS.get(arm, arm))
        if count > 1:
            error = data.success.std(0, ddof=1) / count**0.5
            axes.fill_between(steps, mean - error, mean + error, color=colour, alpha=0.15, linewidth=0)
    axes.set(ylim=(-0.02, 1.02))
    axes.grid(alpha=0.3)


def score_beside_success(runs: Sequence[records.Record]) -> Figure | None:
    """Plot the verifier's score and true success in training, if the runs logged them.

    The first rising while the second does not is the mark of reward hacking.
    """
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
                steps, values = zip(*points, strict=True)
                axes.plot(steps, values, color=colour, marker=".", alpha=0.7, label=label if number == 0 else None)
    if not axes.lines:
        return None
    axes.set(xlabel="steps", ylabel="in recent training", ylim=(-0.02, 1.02))
    axes.legend()
    return figure


def sample_figure(folder: Path, record: records.Record) -> Figure | None:
    """Draw a rollout of a run's final policy over its progress curve, if the run kept one."""
    if "sample_curve" not in record or not (folder / records.SAMPLE).exists():
        return None
    rollout = next(read_rollouts(folder / records.SAMPLE, None))
    outcome = "Success" if rollout.success else "Failure"
    return filmstrip(rollout.frames, record["sample_curve"], f"{outcome}: {rollout.task}")
