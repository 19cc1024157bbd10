"""Find out, before any large download or paid batch, whether a run can start."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from verifier_rl.configs.grpo import GrpoRun
from verifier_rl.configs.presets import Run
from verifier_rl.configs.robot import RobotRun
from verifier_rl.configs.verifier import VerifierConfig
from verifier_rl.experiments.check import judge, robot
from verifier_rl.experiments.check.machine import Needs
from verifier_rl.rewards.errors import needs_extra

type _Check = tuple[str, Callable[[], str]]
"""A name, and what looks: it returns what it saw, or raises an error that names the fix."""


@dataclass(frozen=True)
class Finding:
    """What one check saw."""

    name: str
    passed: bool
    text: str

    def __str__(self) -> str:
        return f"{'ok' if self.passed else 'FAILED':7}{self.name}: {self.text}"


def check_run(config: Run, out: str = ".", *, estimate: bool = True) -> list[Finding]:
    """Check a run's models, data, server, renderer, memory and disk. One failure stops no other check.

    It downloads only settings, tokenizers and data, and asks a server for one score.

    Args:
        config: The run's settings.
        out: Where the run would be kept.
        estimate: Also estimate the verifier's tokens, cost and time.

    Example:
        ```python
        from verifier_rl.configs.presets import load_preset
        from verifier_rl.experiments.check import check_run

        for finding in check_run(load_preset("math-small").run):
            print(finding)
        ```
    """
    needs, findings = Needs(), []
    checks = [*(_robot_checks(config, needs) if isinstance(config, RobotRun) else _grpo_checks(config, needs))]
    if (settings := _verifier_of(config)) is not None:
        trial = judge.Trial(config, settings, needs)
        checks.append(("verifier", trial.check))
        checks += [("estimate", trial.estimate)] * estimate
    checks += [("memory", needs.check_memory), ("disk", partial(needs.check_disk, out))]
    for name, look in checks:
        try:
            findings.append(Finding(name, True, look()))
        except (ValueError, OSError, ImportError, RuntimeError) as error:
            findings.append(Finding(name, False, " ".join(str(error).split())))
    return findings


def require_ready(runs: Sequence[Run], out: str) -> None:
    """Raise a `ValueError` with each failed check of one of these arms: one with a verifier, if there is one."""
    run = next((run for run in runs if _verifier_of(run) is not None), runs[0])
    if failed := [str(finding) for finding in check_run(run, out, estimate=False) if not finding.passed]:
        raise ValueError("\n".join(["The run cannot start. --no-check skips these checks.", *failed]))


def _verifier_of(config: Run) -> VerifierConfig | None:
    if isinstance(config, RobotRun):
        return config.verifier if config.reward == "verifier" else None
    return config.verifier if config.preference == "verifier" and config.reward.weight else None


def _robot_checks(config: RobotRun, needs: Needs) -> Iterator[_Check]:
    yield "simulator", partial(robot.check_simulator, config)
    if config.policy is not None and not config.policy.endswith(".safetensors"):
        yield "policy", partial(robot.check_pi0, config.policy, needs)


def _grpo_checks(config: GrpoRun, needs: Needs) -> Iterator[_Check]:
    if config.task == "data":
        with needs_extra("grpo"):
            from verifier_rl.experiments.check.grpo import check_policy
        yield "policy and data", partial(check_policy, config, needs)
