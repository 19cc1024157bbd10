"""The main job, small: fit a verifier, audit it, and train with and without it."""

from pathlib import Path
from typing import cast

from verifier_rl.configs.presets import load_preset, override
from verifier_rl.configs.robot import RobotRun
from verifier_rl.experiments.audit import audit_verifier
from verifier_rl.experiments.audit.report import summary
from verifier_rl.experiments.compare import compare
from verifier_rl.experiments.compare.figures import sample_figure
from verifier_rl.experiments.compare.layout import run_folder
from verifier_rl.experiments.compare.summary import table
from verifier_rl.experiments.reporting.page import text_table
from verifier_rl.experiments.runs import records
from verifier_rl.rewards.errors import VerifierError, needs_extra
from verifier_rl.rewards.verifier import Verifier

_TASK = "lever-pull"
"""Chosen from the measured tasks as one that the sparse reward does not solve."""
_AUDIT_SEEDS = 4_000_000
_AUDIT_ROLLOUTS = 20


def run_demo(out: Path, steps: int) -> None:
    """Run the three stages on the metaworld preset, with `steps` env steps for each arm, and keep it all in `out`."""
    with needs_extra("all"):
        from verifier_rl.experiments.runs.robot.setup import build_verifier, env_maker
        from verifier_rl.wrappers.scripted import scripted_rollouts

    # So short a run would not earn back the time that compiling takes.
    short = {"task": _TASK, "steps": steps, "sparse_budget": 1, "evaluations": 10, "sac": {"compile": False}}
    config = override(cast(RobotRun, load_preset("metaworld").run), short)
    make_env, out = env_maker(config), out.resolve()
    print(f"1/3 Fitting {config.verifier.model} on {config.fit_rollouts} videos of Meta-World's {config.task}")
    verifier = cast(Verifier, build_verifier(config, make_env, out / "fitted", out))
    print(f"2/3 Auditing it on {_AUDIT_ROLLOUTS} new rollouts")
    with make_env() as env:
        report = audit_verifier(verifier, scripted_rollouts(env, _AUDIT_ROLLOUTS, _AUDIT_SEEDS, config.frames), out)
    print(summary(report))
    if report["verdict"] != "pass":
        raise VerifierError(f"The fitted verifier did not pass its audit: see {out / 'audit.html'}")
    print("3/3 Training SAC with the sparse reward and with the verifier's (one seed, so only a sketch)")
    result = compare(config, out, seeds=[0])
    print(text_table(table(result)))
    if failures := [cause for arm in result["arms"].values() for cause in arm["failed_seeds"].values()]:
        raise VerifierError(f"A run failed:\n{failures[0]}")
    folder = run_folder(out, "verifier", 0)
    if figure := sample_figure(folder, records.read_record(folder)):
        figure.savefig(out / "progress.png", dpi=120)
    print(
        f"Report: {out / 'report.html'}\nLearning curves: {out / 'curves.png'}\n"
        f"A rollout over its progress: {out / 'progress.png'}"
    )
