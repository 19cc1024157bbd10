"""The commands. Their arguments or fields are their flags, and each imports what it needs only when it runs."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tyro
from tyro.conf import Positional

from verifier_rl.configs.bench import BenchConfig
from verifier_rl.configs.fit import FIT_FRAMES, AuditConfig, FitConfig
from verifier_rl.configs.presets import Run
from verifier_rl.configs.shaping import ShapingConfig
from verifier_rl.configs.verifier import VerifierConfig

if TYPE_CHECKING:
    from verifier_rl.experiments.compare.summary import Summary
    from verifier_rl.rewards.verifier import Verifier

type Flat[T] = Annotated[T, tyro.conf.arg(name="")]
"""Settings whose flags have no prefix."""
type _Line = tuple[Mapping[str, object], Mapping[str, object] | Exception]
"""What a line of output is about, and its result."""


def demo(out: Path = Path("runs/demo"), steps: int = 10_000) -> None:
    """Fit and audit a verifier, then train SAC on Meta-World with and without it."""
    from verifier_rl.experiments.demo import run_demo

    run_demo(out, steps)


@dataclass(frozen=True)
class Train[R: Run]:
    """One run of a preset. Any field can be set by a flag, and a run that was stopped resumes."""

    config: Flat[R]
    out: Path
    """The run's folder."""

    def run(self) -> None:
        """Train, and print how success changed."""
        from verifier_rl.experiments.runs import train

        curve = train(self.config, self.out)["curve"]
        if curve:
            first, last = curve[0]["success"], curve[-1]["success"]
            print(f"Success went from {first:.3f} to {last:.3f}. The record is in {self.out}.")


@dataclass(frozen=True)
class Compare[R: Run]:
    """Arms × seeds of a preset, then a report."""

    config: Flat[R]
    out: Path
    """The folder for the report and the runs."""
    arms: tuple[str, ...]
    """The rewards to compare."""
    seeds: tuple[int, ...]
    """Each arm runs once with each."""
    workers: int | None = None
    """How many runs go at once. Unset: one per core, or one where there is a GPU."""
    slurm: str | None = None
    """submitit's parameters as a JSON object, to run on a cluster."""

    def run(self) -> None:
        """Run the comparison, and print its table."""
        from verifier_rl.experiments.compare import compare

        slurm = None if self.slurm is None else json.loads(self.slurm)
        summary = compare(self.config, self.out, self.arms, self.seeds, workers=self.workers, slurm=slurm)
        _show(summary, self.out)


def report(folder: Positional[Path]) -> None:
    """Write a comparison's report again from its run records, or one report for a folder of comparisons."""
    from verifier_rl.experiments.compare.report import write_report
    from verifier_rl.experiments.compare.suite import is_suite, suite_table, write_suite_report
    from verifier_rl.experiments.reporting.page import text_table

    if not is_suite(folder):
        _show(write_report(folder), folder)
        return
    summary = write_suite_report(folder)
    for baseline in summary["against"]:
        print(text_table(suite_table(summary, baseline)), end="\n\n")
    print(f"No arm learned: {', '.join(summary['unlearned']) or 'none'}\nReport: {folder / 'report.html'}")


def audit(
    data: Positional[str],
    verifier: Flat[VerifierConfig],
    settings: Flat[AuditConfig],
    out: Path = Path("runs/audit"),
    task: str | None = None,
    camera: str | None = None,
) -> None:
    """Is this verifier any good on these rollouts or labelled solutions?

    Args:
        task: The instruction, for rollouts that hold none.
        camera: Which of a LeRobot data set's cameras to read.
    """
    from verifier_rl.experiments.audit import audit_verifier
    from verifier_rl.experiments.audit.report import summary
    from verifier_rl.experiments.audit.sampling import read_data

    items = read_data(data, settings.frames, labelled=True, task=task, camera=camera)
    print(summary(audit_verifier(_open(verifier), items, out, settings)))
    print(f"Report: {out / 'audit.html'}")


def fit(
    data: Positional[str],
    model: str,
    out: Path,
    settings: Flat[FitConfig],
    teacher: VerifierConfig,
    task: str | None = None,
    camera: str | None = None,
) -> None:
    """Adapt a small model into a verifier. With --teacher.model, that verifier's scores are the labels.

    Args:
        task: The instruction, for rollouts that hold none.
        camera: Which of a LeRobot data set's cameras to read.
    """
    from verifier_rl.experiments.audit.sampling import read_data
    from verifier_rl.experiments.reporting.page import text_table
    from verifier_rl.rewards.errors import needs_extra

    frames = ShapingConfig.frames if teacher.model else FIT_FRAMES
    items: list[Any] = list(read_data(data, frames, labelled=teacher.model is None, task=task, camera=camera))
    with needs_extra("local"):
        from verifier_rl.trainers.fit import fit_verifier

    figures = fit_verifier(items, model, out, settings, teacher=_open(teacher) if teacher.model else None)
    print(text_table(list(figures.items())))
    print(f"Saved to {out}. These figures are from held-out folds; check it on new data with `verifier-rl audit`.")


def rank(file: Positional[str], verifier: Flat[VerifierConfig]) -> None:
    """Rank each problem's solutions in a JSONL, CSV or Parquet file, and print a line of JSON per problem."""
    from verifier_rl.rewards.data.read_solutions import read_solutions

    problems = read_solutions(file, labelled=False)
    rankings = _open(verifier).rank_many([(p.task, [solution.text for solution in p.solutions]) for p in problems])
    _print_lines(
        (
            {"problem": problem.task},
            ranking if isinstance(ranking, Exception) else {"best": ranking.best, **vars(ranking)},
        )
        for problem, ranking in zip(problems, rankings, strict=True)
    )


def progress(
    video: Positional[Path],
    verifier: Flat[VerifierConfig],
    task: str | None = None,
    frames: int = 10,
    picture: Path | None = None,
) -> None:
    """Print the progress curve of a video or .npz rollout, or of each in a folder, as a line of JSON.

    Args:
        picture: A PNG to draw the first rollout's frames over its curve in.
    """
    from verifier_rl.experiments.reporting.filmstrip import filmstrip
    from verifier_rl.rewards.data.read_rollouts import read_rollouts

    rollouts = list(read_rollouts(video, ShapingConfig(frames=frames).frames, task))
    curves = _open(verifier).progress_many([(rollout.task, rollout.frames) for rollout in rollouts])
    if picture and not isinstance(curves[0], Exception):
        filmstrip(rollouts[0].frames, curves[0], rollouts[0].task).savefig(picture)
    _print_lines(
        (
            {"file": rollout.name, "frames": rollout.steps},
            curve if isinstance(curve, Exception) else {"progress": curve},
        )
        for rollout, curve in zip(rollouts, curves, strict=True)
    )


def relabel(folder: Positional[Path], verifier: Flat[VerifierConfig], shaping: Flat[ShapingConfig]) -> None:
    """Print new rewards for recorded rollouts, as a line of JSON each. No simulator is needed."""
    from verifier_rl.rewards.data.read_rollouts import read_rollouts
    from verifier_rl.rewards.progress.relabel import relabel as relabel_rollouts

    def results() -> Iterator[_Line]:
        rollouts, judge = read_rollouts(folder, shaping.frames), _open(verifier)
        for batch in batched(rollouts, 32, strict=False):
            for rollout, result in zip(batch, relabel_rollouts(batch, judge, shaping), strict=True):
                about = {"file": rollout.name}
                if isinstance(result, Exception):
                    yield about, result
                else:
                    yield about, {"env_rewards": result.env_rewards.tolist(), "rewards": result.rewards.tolist()}

    _print_lines(results())


def bench(settings: Flat[BenchConfig], out: Path | None = None) -> None:
    """Time each job beside its baseline, in one run."""
    from verifier_rl.experiments.bench import run_benchmarks

    run_benchmarks(settings, out)


FUNCTIONS = (demo, report, audit, fit, rank, progress, relabel, bench)
"""The commands that take no preset."""


def _open(config: VerifierConfig) -> Verifier:
    from verifier_rl.rewards.verifier import Verifier

    if config.model is None:
        raise ValueError("Name the verifier with --model")
    return Verifier.from_config(config)


def _print_lines(results: Iterable[_Line]) -> None:
    """An unknown result gets an `error` in its line, and the command fails once all lines are out."""
    errors = []
    for about, result in results:
        if isinstance(result, Exception):
            errors.append(result)
            result = {"error": str(result)}
        print(json.dumps({**about, **result}))
    if errors:
        raise errors[0]


def _show(summary: Summary, out: Path) -> None:
    from verifier_rl.experiments.compare.summary import table
    from verifier_rl.experiments.reporting.page import text_table

    print(f"{text_table(table(summary))}\nReport: {out / 'report.html'}")
    failed = [(name, *item) for name, arm in summary["arms"].items() for item in arm["failed_seeds"].items()]
    if failed:
        sys.exit("\n".join(f"{arm}, seed {seed}: {cause.strip().splitlines()[-1]}" for arm, seed, cause in failed))
