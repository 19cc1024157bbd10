"""The commands. Their arguments or fields are their flags, and each imports what it needs only when it runs."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro
from tyro.conf import Positional

from verifier_rl.configs.bench import BenchConfig
from verifier_rl.configs.fit import AuditConfig, FitConfig
from verifier_rl.configs.presets import Run, arm_of
from verifier_rl.configs.serve import ServeConfig
from verifier_rl.configs.shaping import ShapingConfig
from verifier_rl.configs.verifier import VerifierConfig

if TYPE_CHECKING:
    from verifier_rl.experiments.compare.summary import Summary
    from verifier_rl.rewards.verifier import Verifier

type Flat[T] = Annotated[T, tyro.conf.arg(name="")]
"""Settings whose flags have no prefix."""
type _Line = tuple[Mapping[str, object], Mapping[str, object] | Exception]
"""What a line of output is about, and its result."""


def demo(out: Path = Path("runs/demo"), steps: int = 16_000) -> None:
    """Fit and audit a verifier, then train SAC on Meta-World with and without it."""
    from verifier_rl.experiments.demo import run_demo

    run_demo(out, steps)


@dataclass(frozen=True)
class Check[R: Run]:
    """Whether a run of a preset can start here, and what its verifier will cost."""

    config: Flat[R]
    out: Path
    """Where the run would be kept."""

    def run(self) -> None:
        """Print each finding, and fail if one did."""
        from verifier_rl.experiments.check import check_run

        findings = check_run(self.config, str(self.out))
        print(*findings, sep="\n")
        if not all(finding.passed for finding in findings):
            sys.exit(1)


@dataclass(frozen=True)
class Train[R: Run]:
    """One run of a preset. Any field can be set by a flag, and a run that was stopped resumes."""

    config: Flat[R]
    out: Path
    """The run's folder."""
    check: bool = True
    """First check that the run can start."""

    def run(self) -> None:
        """Train, and print how success changed."""
        from verifier_rl.experiments.check import require_ready
        from verifier_rl.experiments.runs import records, train

        if self.check and not (self.out / records.RECORD).exists():
            require_ready([self.config], str(self.out))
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
    check: bool = True
    """First check that the runs can start. Not with Slurm, whose jobs run on other machines."""

    def run(self) -> None:
        """Run the comparison, and print its table."""
        from verifier_rl.experiments.check import require_ready
        from verifier_rl.experiments.compare import compare
        from verifier_rl.experiments.runs.records import RECORD

        if self.check and self.arms and self.slurm is None and not any(self.out.glob(f"*/*/{RECORD}")):
            require_ready([arm_of(self.config, arm, 0) for arm in self.arms], str(self.out))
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
    camera: tuple[str, ...] = (),
    env: str | None = None,
    success: str | None = None,
) -> None:
    """Is this verifier any good on these rollouts or labelled solutions?

    Args:
        task: The instruction, for rollouts that hold none.
        camera: Which cameras' views to read. Unset: those that the verifier was fitted on.
        env: A Gymnasium id, to search that env for a failure that scores like a success.
        success: For an env with no success flag: a key of its info, or MODULE:FUNCTION.
    """
    from verifier_rl.experiments.audit import audit_verifier
    from verifier_rl.experiments.audit.report import summary
    from verifier_rl.experiments.user_code import as_success, make_env

    judge, searched = _open(verifier), None if env is None else make_env(env)
    result = audit_verifier(
        judge, data, out, settings, task=task, cameras=camera, env=searched, success=as_success(success)
    )
    print(summary(result))
    print(f"Report: {out / 'audit.html'}")


def fit(
    data: Positional[str],
    model: str,
    out: Path,
    settings: Flat[FitConfig],
    teacher: VerifierConfig,
    task: str | None = None,
    camera: tuple[str, ...] = (),
) -> None:
    """Adapt a small model into a verifier. With --teacher.model, that verifier's scores are the labels.

    Args:
        task: The instruction, for rollouts that hold none.
        camera: Which cameras' views to read.
    """
    from verifier_rl.experiments.reporting.page import text_table
    from verifier_rl.rewards.errors import needs_extra

    with needs_extra("local"):
        from verifier_rl.trainers.fit import fit_verifier

    labeller = _open(teacher) if teacher.model else None
    figures = fit_verifier(data, model, out, settings, teacher=labeller, task=task, cameras=camera)
    print(text_table(list(figures.items())))
    print(f"Saved to {out}. These figures are from held-out folds; check it on new data with `verifier-rl audit`.")


def rank(file: Positional[str], verifier: Flat[VerifierConfig], pairs: Path | None = None) -> None:
    """Rank each problem's solutions in a JSONL, CSV or Parquet file, and print a line of JSON per problem.

    Args:
        pairs: A JSONL file to write each problem's best and worst solution to, as TRL's DPOTrainer loads them.
    """
    from verifier_rl.rewards.data.read_solutions import read_solutions
    from verifier_rl.rewards.groups.pairs import write_pairs

    problems = read_solutions(file, labelled=False)
    rankings = _open(verifier).rank_many([(p.task, [solution.text for solution in p.solutions]) for p in problems])
    if pairs is not None:
        write_pairs(pairs, problems, rankings)
    _print_lines(
        (
            {"problem": problem.task, **_row_ids(problem.ids)},
            ranking if isinstance(ranking, Exception) else ranking.summary(),
        )
        for problem, ranking in zip(problems, rankings, strict=True)
    )


def progress(
    video: Positional[Path],
    verifier: Flat[VerifierConfig],
    task: str | None = None,
    frames: int = 10,
    picture: Path | None = None,
    camera: tuple[str, ...] = (),
) -> None:
    """Print the progress curve of a video or .npz rollout, or of each in a folder, as a line of JSON.

    Args:
        picture: A PNG to draw the first rollout's frames over its curve in.
        camera: Which cameras' views to read. Unset: those that the verifier was fitted on.
    """
    from verifier_rl.experiments.reporting.filmstrip import filmstrip
    from verifier_rl.rewards.data.read_rollouts import read_rollouts

    count, judge = ShapingConfig(frames=frames).frames, _open(verifier, video)
    rollouts = list(read_rollouts(video, count, task, camera or judge.cameras, labelled=False))
    curves = judge.progress_many([(rollout.task, rollout.frames) for rollout in rollouts])
    if picture and not isinstance(curves[0], Exception):
        filmstrip(rollouts[0].frames, curves[0], rollouts[0].task).savefig(picture)
    _print_lines(
        (
            {"file": rollout.name, "frames": rollout.steps},
            curve if isinstance(curve, Exception) else {"progress": curve},
        )
        for rollout, curve in zip(rollouts, curves, strict=True)
    )


def relabel(
    folder: Positional[Path],
    verifier: Flat[VerifierConfig],
    shaping: Flat[ShapingConfig],
    task: str | None = None,
    camera: tuple[str, ...] = (),
    name: str = "verifier-rl",
    repo_id: str | None = None,
) -> None:
    """Print new rewards for recorded rollouts, or write each frame's progress into a LeRobot data set's scores.

    Args:
        task: The instruction, in place of the stored ones.
        camera: Which cameras' views to read. Unset: those that the verifier was fitted on.
        name: For a LeRobot data set: the name of the score.
        repo_id: The id that LeRobot will load that data set under. Unset: the folder's last two names.
    """
    from verifier_rl.rewards.data.lerobot import is_lerobot
    from verifier_rl.rewards.data.read_rollouts import read_rollouts
    from verifier_rl.rewards.progress.lerobot_scores import write_progress
    from verifier_rl.rewards.progress.relabel import relabel as relabel_rollouts

    judge = _open(verifier, folder)
    if is_lerobot(folder):
        print(f"Saved to {write_progress(folder, judge, name, shaping.frames, task, camera, repo_id)}")
        return

    def results() -> Iterator[_Line]:
        rollouts = read_rollouts(folder, shaping.frames, task, camera or judge.cameras)
        for batch in batched(rollouts, 32, strict=False):
            for rollout, result in zip(batch, relabel_rollouts(batch, judge, shaping), strict=True):
                about = {"file": rollout.name}
                if isinstance(result, Exception):
                    yield about, result
                else:
                    yield about, {"env_rewards": result.env_rewards.tolist(), "rewards": result.rewards.tolist()}

    _print_lines(results())


def record(
    env: Positional[str],
    policy: str,
    out: Path,
    count: int = 10,
    task: str | None = None,
    success: str | None = None,
    camera: tuple[str, ...] = (),
    seed: int = 0,
) -> None:
    """Record a policy's episodes as demonstrations.

    Args:
        env: A Gymnasium id.
        policy: MODULE:NAME of a function from an observation to an action, or of a model with `predict`.
        task: The instruction, for an env that has none.
        success: For an env with no success flag: a key of its info, or MODULE:FUNCTION.
        camera: Images in the observation to record, in place of render().
    """
    from verifier_rl.experiments.user_code import as_success, make_env, named
    from verifier_rl.wrappers.demonstrations import record_demonstrations

    with make_env(env) as made:
        rollouts = record_demonstrations(
            made, named(policy), out, count, task=task, success=as_success(success), cameras=camera, seed=seed
        )
    print(f"Saved {count} episodes to {out}, of which {sum(bool(x.success) for x in rollouts)} succeeded.")


def evaluate(run: Positional[Path], episodes: int = 50, videos: int = 3) -> None:
    """Measure a robot run's policy on new starts, and film it with the verifier's progress."""
    from verifier_rl.experiments.runs.robot import evaluation

    result = evaluation.evaluate(run, episodes, videos)
    low, high = result["ci95"]
    print(f"Success after {result['step']} steps: {result['success']:.2f} ({low:.2f} to {high:.2f})")
    print(*result["videos"], sep="\n")


def serve(verifier: Flat[VerifierConfig], settings: Flat[ServeConfig]) -> None:
    """Serve the verifier's scores and rewards over HTTP, and with --upstream a best-of-N proxy for agents."""
    from verifier_rl.experiments import serve as server

    server.check_address(settings)
    server.serve(_open(verifier), settings)


def bench(settings: Flat[BenchConfig], out: Path | None = None) -> None:
    """Time each job beside its baseline, in one run."""
    from verifier_rl.experiments.bench import run_benchmarks

    run_benchmarks(settings, out)


FUNCTIONS = (demo, report, evaluate, record, audit, fit, rank, progress, relabel, serve, bench)
"""The commands that take no preset."""


def _row_ids(ids: tuple[object, ...]) -> dict[str, object]:
    """The one `id` of a problem's rows, or a list with each solution's."""
    return {"id": ids[0] if ids.count(ids[0]) == len(ids) else ids} if ids else {}


def _open(config: VerifierConfig, data: Path | None = None) -> Verifier:
    """A mistyped path to the `data` is named before the model loads."""
    from verifier_rl.rewards.verifier import Verifier

    if data is not None and not data.exists():
        raise FileNotFoundError(f"{data} does not exist")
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
        print(json.dumps({**about, **result}, default=str))
    if errors:
        raise errors[0]


def _show(summary: Summary, out: Path) -> None:
    from verifier_rl.experiments.compare.summary import table
    from verifier_rl.experiments.reporting.page import text_table

    print(f"{text_table(table(summary))}\nReport: {out / 'report.html'}")
    failed = [(name, *item) for name, arm in summary["arms"].items() for item in arm["failed_seeds"].items()]
    if failed:
        sys.exit("\n".join(f"{arm}, seed {seed}: {cause.strip().splitlines()[-1]}" for arm, seed, cause in failed))
