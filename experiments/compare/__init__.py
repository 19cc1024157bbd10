"""Run arms × seeds, on this machine's cores or through Slurm."""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from tqdm import tqdm

from verifier_rl.configs.checks import check_int
from verifier_rl.configs.presets import Run, arm_of
from verifier_rl.configs.robot import RobotRun
from verifier_rl.experiments.compare.layout import FAILURE, FORMAT_VERSION, PLAN, run_folder
from verifier_rl.experiments.compare.report import write_report
from verifier_rl.experiments.compare.summary import Summary
from verifier_rl.experiments.compare.workers import Job, run_locally, run_on_slurm
from verifier_rl.experiments.runs import Correctness, MakeEnv, MakeLearner, records, train
from verifier_rl.experiments.runs.inputs import describe_inputs
from verifier_rl.rewards.errors import needs_extra
from verifier_rl.rewards.protocols import ProgressVerifier, RankingVerifier
from verifier_rl.rewards.storage import read_json, write_json
from verifier_rl.wrappers.dsrl import FlowPolicy
from verifier_rl.wrappers.task import Success


def compare(
    config: Run,
    out: str | os.PathLike[str],
    arms: Sequence[str] = ("sparse", "verifier"),
    seeds: Sequence[int] = (0, 1, 2),
    *,
    workers: int | None = None,
    slurm: Mapping[str, object] | None = None,
    make_env: MakeEnv | None = None,
    policy: FlowPolicy | None = None,
    verifier: ProgressVerifier | RankingVerifier | None = None,
    task: str | None = None,
    success: Success | None = None,
    learner: MakeLearner | None = None,
    correctness: Correctness | None = None,
) -> Summary:
    """Train each arm with each seed, and report how much sooner each arm learns than the sparse one.

    Each run has a process of its own, and one that fails stops no other. The same call resumes what is not finished.
    Ctrl-C or SIGTERM stops the local runs, and leaves each robot run a checkpoint.

    Args:
        config: The settings that all runs share, a `RobotRun` or a `GrpoRun`. Its seed is not used.
        out: The folder for the report, and for each run in `ARM/seed-N/`.
        arms: The rewards to compare. Robots have sparse, verifier, frozen, pixels, paper, potential and clock; Fetch
            also oracle; and Meta-World dense, demos and verifier+demos. GRPO has sparse, verifier, random and oracle.
        seeds: Each arm runs once with each.
        workers: How many local runs go at once. Unset: one per core, or one where there is a GPU.
        slurm: submitit's parameters, such as `slurm_partition` and `timeout_min`, to run on a cluster instead.
        make_env: For robots: makes your own env, in place of the one that `config` names.
        policy: For robots: your own flow policy to steer. Your own env without one is trained by plain SAC.
        verifier: Your own verifier, in place of the one that `config` names.
        task: For robots: the instruction, for an env that has none.
        success: For robots: a key of `info`, or a function of the observation and the info, that is true at the goal.
        learner: For robots: makes your own SB3 model, given the env and a seed. It gets the reward at each step.
        correctness: For GRPO: your own check of answers, as `VerifierReward` takes it.

    Returns:
        What `summary.json` holds. A run that failed is among its arm's `failed_seeds`, with its error and its log.

    Example:
        ```python
        from verifier_rl import compare
        from verifier_rl.configs.presets import load_preset

        summary = compare(load_preset("fetch").run, "runs/fetch", arms=["sparse", "oracle"], seeds=[0, 1])
        print(summary["arms"]["oracle"]["efficiency_ratio"])
        ```
    """
    out, config = Path(out).resolve(), replace(config, seed=0)
    plan = _stored_plan(out)
    config = records.as_begun(config, plan and plan["config"])
    parts: dict[str, Any] = {"make_env": make_env, "policy": policy, "verifier": verifier}
    parts |= {"task": task, "success": success, "learner": learner}
    unused = _check_robot_parts(config, arms, parts) if isinstance(config, RobotRun) else []
    start = partial(train, shared=out, correctness=correctness, **parts)
    jobs, steps = [], 0
    for seed in dict.fromkeys(seeds):
        for arm in dict.fromkeys(arms):
            folder, run = run_folder(out, arm, seed), arm_of(config, arm, seed)
            jobs.append(Job(folder, partial(start, run, folder)))
            steps += run.steps
    if workers is None:
        workers = 1 if shutil.which("nvidia-smi") else os.process_cpu_count() or 1
    check_int("workers", workers, 1)
    _extend_plan(out, plan, config, describe_inputs(config, make_env, verifier, task), unused, arms, seeds)
    unfinished = [job for job in jobs if not records.is_complete(job.folder)]
    for job in unfinished:
        job.folder.mkdir(parents=True, exist_ok=True)
        (job.folder / FAILURE).unlink(missing_ok=True)

    with tqdm(total=steps, unit="step", desc=f"{len(jobs)} runs") as bar:

        def show_progress() -> None:
            bar.update(sum(records.last_evaluated_step(job.folder) for job in jobs) - bar.n)

        show_progress()
        if slurm is None:
            run_locally(unfinished, workers, show_progress)
        elif unfinished:
            run_on_slurm(unfinished, out / "slurm", slurm, show_progress)
    return write_report(out)


def _check_robot_parts(config: RobotRun, arms: Sequence[str], given: dict[str, Any]) -> list[str]:
    """Refuse an arm that cannot run with the user's own parts, and return the settings that those replace."""
    if all(part is None for part in given.values()):
        return []
    with needs_extra("all"):
        from verifier_rl.experiments.runs.robot.checks import check_parts
        from verifier_rl.experiments.runs.robot.setup import RobotParts

    parts = RobotParts(**given)
    for arm in arms:
        check_parts(cast(RobotRun, arm_of(config, arm, 0)), parts)
    return parts.unused_settings(config)


def _stored_plan(out: Path) -> dict[str, Any] | None:
    """The folder's plan, once a run has started in it."""
    started = (out / PLAN).exists() and any(out.glob(f"*/*/{records.RECORD}"))
    return read_json(out / PLAN, FORMAT_VERSION) if started else None


def _extend_plan(
    out: Path,
    plan: dict[str, Any] | None,
    config: Run,
    inputs: dict[str, object],
    unused: list[str],
    arms: Sequence[str],
    seeds: Sequence[int],
) -> None:
    """A folder may gain arms and seeds, but never other settings."""
    settings = records.plain(config, unused) | {"inputs": inputs}
    plan = plan or {"format_version": FORMAT_VERSION, "config": settings, "runs": {}}
    records.refuse_other_settings(out, plan["config"], records.plain(config) | settings)
    for arm in arms:
        plan["runs"][arm] = sorted({*plan["runs"].get(arm, ()), *seeds})
    write_json(out / PLAN, plan)
