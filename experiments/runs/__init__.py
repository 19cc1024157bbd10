"""Start one run of either kind."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import gymnasium as gym

from verifier_rl.configs.presets import Run
from verifier_rl.configs.robot import RobotRun
from verifier_rl.experiments.runs.records import Record, only_writer
from verifier_rl.rewards.errors import needs_extra
from verifier_rl.rewards.protocols import ProgressVerifier, RankingVerifier
from verifier_rl.wrappers.dsrl import FlowPolicy
from verifier_rl.wrappers.task import Success

type MakeEnv = Callable[[], gym.Env[Any, Any]]
type MakeLearner = Callable[[Any, int], Any]
"""Makes an SB3 model, given its vector env and its seed."""
type Correctness = Callable[..., Any]
"""A function like `check_answer`, or a TRL reward function."""


def train(
    config: Run,
    out: str | os.PathLike[str],
    *,
    shared: Path | None = None,
    make_env: MakeEnv | None = None,
    policy: FlowPolicy | None = None,
    verifier: ProgressVerifier | RankingVerifier | None = None,
    task: str | None = None,
    success: Success | None = None,
    learner: MakeLearner | None = None,
    correctness: Correctness | None = None,
) -> Record:
    """Train, or resume what `out` holds, and return the run's record.

    Args:
        config: The run's settings, a `RobotRun` or a `GrpoRun`.
        out: The run's folder.
        shared: Where to keep a cloned base policy, for other runs to use too. Unset: `out`.
        make_env: For robots: makes your own env, in place of the one that `config` names.
        policy: For robots: your own flow policy to steer. Your own env without one is trained by plain SAC.
        verifier: Your own verifier, with `progress` for robots and `rank` for GRPO.
        task: For robots: the instruction, for an env that has none.
        success: For robots: a key of `info`, or a function of the observation and the info, that is true at the goal.
        learner: For robots: makes your own SB3 model, given the env and a seed. It gets the reward at each step.
        correctness: For GRPO: your own check of answers, as `VerifierReward` takes it.
    """
    if isinstance(config, RobotRun):
        if correctness is not None:
            raise TypeError("A robot run takes no `correctness`: its env says what a success is")
        with needs_extra("all"):
            from verifier_rl.experiments.runs.robot.setup import RobotParts
            from verifier_rl.experiments.runs.robot.train import train_robot

        parts = RobotParts(make_env, policy, cast(ProgressVerifier | None, verifier), task, success, learner)
        with only_writer(Path(out)):
            return train_robot(config, Path(out), parts, shared)
    if any(part is not None for part in (make_env, policy, task, success, learner)):
        raise TypeError("A GRPO run takes no `make_env`, `policy`, `task`, `success` or `learner`")
    from verifier_rl.experiments.runs.grpo.train import train_grpo

    with only_writer(Path(out)):
        return train_grpo(config, Path(out), cast(RankingVerifier | None, verifier), correctness, shared)
