"""Start one run of either kind."""

import os
from pathlib import Path
from typing import Any

from verifier_rl.configs.presets import Run
from verifier_rl.configs.robot import RobotRun
from verifier_rl.rewards.errors import needs_extra


def train(config: Run, out: str | os.PathLike[str], *, shared: Path | None = None, **parts: Any) -> dict[str, Any]:
    """Train, or resume what `out` holds, and return the run's record.

    `parts` are your own: `make_env`, `policy` and `verifier` for a robot run; `verifier` and `correctness` for GRPO.
    """
    if isinstance(config, RobotRun):
        with needs_extra("all"):
            from verifier_rl.experiments.runs.robot.setup import RobotParts
            from verifier_rl.experiments.runs.robot.train import train_robot

        return train_robot(config, Path(out), RobotParts(**parts), shared)
    from verifier_rl.experiments.runs.grpo.train import train_grpo

    return train_grpo(config, Path(out), shared=shared, **parts)
