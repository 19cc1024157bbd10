"""The main job, small: fit a verifier, audit it, and train with and without it."""

from dataclasses import replace
from pathlib import Path

from verifier_rl.configs.presets import load_preset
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

_AUDIT_SEEDS = 4_000_000
_AUDIT_ROLLOUTS = 30


def run_demo(out: Path, steps: int) -> None:
    """Run the four stages on the fetch preset, with `steps` env steps for each arm, and keep it all in `out`."""
    with needs_extra("all"):
        from verifier_rl.experiments.runs.robot.setup import base_policy, build_verifier, env_maker
        from verifier_rl.wrappers.scripted import scripted_rollouts

    preset = load_preset("fetch").run
    assert isinstance(preset, RobotRun)
    config, make_env = replace(preset, steps=steps, evaluations=8), env_maker(preset)
    print(f"1/4 Fitting {config.verifier.model} on {config.fit_rollouts} scripted rollouts of Fetch pick-and-place")
    verifier, _ = build_verifier(config, make_env, out.resolve() / "fitted")
    print(f"2/4 Auditing it on {_AUDIT_ROLLOUTS} new rollouts")
    with make_env() as env:
        report = audit_verifier(verifier, scripted_rollouts(env, _AUDIT_ROLLOUTS, _AUDIT_SEEDS, config.frames), out)
    print(summary(report))
    if report["verdict"] != "pass":
        raise VerifierError(f"The fitted verifier did not pass its audit: see {out / 'audit.html'}")
    print("3/4 Cloning a weak flow policy from noisy demonstrations")
    base_policy(config, out)
    print("4/4 Steering it with DSRL-SAC, with the sparse reward and with the verifier's (one seed, so only a sketch)")
    result = compare(replace(config, verifier=verifier.config), out, seeds=[0])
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
