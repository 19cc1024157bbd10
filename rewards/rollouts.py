"""A finished episode, and its file. Saved replay buffers name this module."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from verifier_rl.rewards.scoring.evidence import Floats, Frame
from verifier_rl.rewards.storage import replacing

FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class Rollout:
    """Frames of an episode. One from a video or a data set has no `steps` or `env_rewards`."""

    task: str
    frames: Frame = field(repr=False)
    """uint8 [frames, height, width, 3]."""
    success: bool | None = None
    steps: Sequence[int] = ()
    """For each frame, the steps taken before it: from 0 to all of them."""
    env_rewards: Floats = field(default_factory=lambda: np.zeros(0), repr=False)
    terminated: bool = False
    name: str = ""
    goal_step: int | None = None
    """For a success: the steps taken until it reached the goal and stayed there. None means all of them."""
    cameras: tuple[str, ...] = ()
    """The cameras' names, if they are known. Each frame holds their views side by side."""

    def save(self, path: Path, **arrays: ArrayLike) -> None:
        """Write a compressed `.npz` file, with any further arrays."""
        optional = {"success": self.success, "goal_step": self.goal_step, "cameras": self.cameras or None}
        known: dict[str, Any] = {name: value for name, value in optional.items() if value is not None} | arrays
        with replacing(path) as partial, partial.open("wb") as file:
            np.savez_compressed(
                file,
                format_version=FORMAT_VERSION,
                frames=self.frames,
                instruction=self.task,
                steps=np.array(self.steps, int),
                env_rewards=self.env_rewards,
                terminated=self.terminated,
                **known,
            )
