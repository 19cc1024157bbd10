"""A finished episode, and its rewards with the verifier's progress added."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from verifier_rl.configs.shaping import ShapingConfig
from verifier_rl.rewards.errors import VerifierError
from verifier_rl.rewards.evidence import Floats, Frame
from verifier_rl.rewards.foreign import ask_each, checked
from verifier_rl.rewards.shaping import needs_progress, shaping_bonus
from verifier_rl.rewards.storage import replacing

FORMAT_VERSION = 1


class ProgressVerifier(Protocol):
    def progress(self, task: str, frames: Any, /) -> Sequence[float]:
        """One value in [0, 1] per frame."""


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

    def save(self, path: Path) -> None:
        known: dict[str, Any] = {} if self.success is None else {"success": self.success}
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


@dataclass(frozen=True, eq=False)
class Relabelled:
    """One entry per step in `env_rewards`, `bonus` and `rewards`."""

    env_rewards: Floats
    bonus: Floats
    curve: Floats | None
    """The progress at each frame. None where the shaping did not need it."""

    @property
    def rewards(self) -> Floats:
        return self.env_rewards + self.bonus


def relabel(
    rollouts: Sequence[Rollout], verifier: ProgressVerifier, shaping: ShapingConfig
) -> list[Relabelled | VerifierError]:
    """Score the rollouts in one batch. One that the verifier fails on gets the error in its place."""
    for rollout in rollouts:
        if not len(rollout.env_rewards):
            raise ValueError(f"{rollout.name or 'The rollout'} holds no env_rewards: record it with ProgressReward")
    wanted = [rollout for rollout in rollouts if needs_progress(shaping, rollout.success)]
    curves = dict(zip(wanted, progress_curves(wanted, verifier), strict=True))
    return [
        curve if isinstance(curve := curves.get(rollout), VerifierError) else with_curve(rollout, curve, shaping)
        for rollout in rollouts
    ]


def with_curve(rollout: Rollout, curve: Floats | None, shaping: ShapingConfig) -> Relabelled:
    """Spread the frames' progress over the steps between them, in straight lines."""
    states = np.arange(len(rollout.env_rewards) + 1)
    progress = np.zeros(len(states)) if curve is None else np.interp(states, rollout.steps, curve)
    return Relabelled(rollout.env_rewards, shaping_bonus(progress, shaping, rollout.terminated, rollout.success), curve)


def progress_curves(rollouts: Sequence[Rollout], verifier: ProgressVerifier) -> list[Floats | VerifierError]:
    """Each rollout's checked curve, from any object with `progress(task, frames)`."""
    inputs = [(rollout.task, list(rollout.frames)) for rollout in rollouts]
    curves = ask_each(verifier, "progress", inputs)
    return [checked(curve, len(frames), unit=True) for curve, (_, frames) in zip(curves, inputs, strict=True)]
