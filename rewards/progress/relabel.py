"""A rollout's rewards with the verifier's progress added."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from verifier_rl.configs.shaping import ShapingConfig
from verifier_rl.rewards.errors import VerifierError
from verifier_rl.rewards.progress.shaping import needs_progress, shaping_bonus
from verifier_rl.rewards.protocols import ProgressVerifier, ask_each, checked
from verifier_rl.rewards.rollouts import Rollout
from verifier_rl.rewards.scoring.evidence import Floats


@dataclass(frozen=True, eq=False)
class Relabelled:
    """One entry per step in `env_rewards`, `bonus` and `rewards`."""

    env_rewards: Floats
    bonus: Floats
    curve: Floats | None
    """The progress at each frame. None where the shaping did not need it."""

    @property
    def rewards(self) -> Floats:
        """What the trainer learns from."""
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
