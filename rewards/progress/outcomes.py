"""Whether an episode reached its goal, and when."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from verifier_rl.rewards.rollouts import Rollout
from verifier_rl.rewards.scoring.evidence import Floats, Frame

_COMPARED_SIDE = 64
_NAMED = 3


class Outcome:
    """Follows a running episode's rewards and success flags."""

    def __init__(self) -> None:
        self.rewards: list[float] = []
        self.goal_step: int | None = None
        self._flag: bool | None = None

    def add(self, reward: float, flag: bool | None) -> None:
        """Count one step."""
        if not math.isfinite(reward):
            raise ValueError(f"The env's reward at step {len(self.rewards)} of its episode is {reward}")
        self.rewards.append(reward)
        self._flag, self.goal_step = flag, (self.goal_step or len(self.rewards)) if flag else None

    def success(self, terminated: bool) -> bool | None:
        """The last flag. With none, what a reward that is constant until the last step shows, or else None."""
        if self._flag is not None:
            return self._flag
        *earlier, last = self.rewards
        if len(set(earlier)) > 1:
            return None
        usual = earlier[0] if earlier else 0.0
        if not terminated:
            return False if last == usual < 0 else None
        if last != usual:
            return last > usual
        return usual < 0 if usual else None  # To end a cost is the goal, and to end an income is not.

    def rollout(
        self,
        task: str,
        frames: Frame,
        steps: list[int],
        terminated: bool,
        name: str = "",
        cameras: tuple[str, ...] = (),
    ) -> Rollout:
        """The finished episode, with these frames."""
        success, rewards = self.success(terminated), np.array(self.rewards)
        return Rollout(task, frames, success, steps, rewards, terminated, name, self.goal_step, cameras)


def goal_index(flags: ArrayLike) -> int | None:
    """Where the last run of true flags begins, or None if none is true."""
    begins = np.flatnonzero(np.diff(np.asarray(flags, int), prepend=0) > 0)
    return int(begins[-1]) if len(begins) else None


def time_labels(rollout: Rollout) -> Floats:
    """A success's frames run from 0 at its start to 1 where it reached its goal, and stay there."""
    if rollout.goal_step and len(rollout.steps):
        return np.interp(rollout.steps, [0, rollout.goal_step], [0, 1])
    count = len(rollout.frames)
    goal = count - 1 if rollout.terminated else _last_moving_frame(rollout.frames)
    return np.interp(np.arange(count), [0, goal], [0, 1])


def refuse_unknown_outcomes(rollouts: Sequence[Rollout]) -> None:
    """A rollout with no outcome counts as a demonstration, which is safe only if all are such, and no env's own."""
    unknown = [(index, rollout) for index, rollout in enumerate(rollouts) if rollout.success is None]
    names = ", ".join(rollout.name or f"rollout {index}" for index, rollout in unknown[:_NAMED])
    names += f" and {len(unknown) - _NAMED} more" if len(unknown) > _NAMED else ""
    if any(len(rollout.env_rewards) for _, rollout in unknown):
        raise ValueError(f"The env did not say how these episodes ended: {names}. Record them with `success=`.")
    if 0 < len(unknown) < len(rollouts):
        raise ValueError(f"Some rollouts are labelled as a success or a failure, and these are not: {names}")


def _last_moving_frame(frames: Frame) -> int:
    """The first frame of an idle tail, in which each differs from the last by little more than noise; or the last."""
    stride, last = max(1, min(frames.shape[1:3]) // _COMPARED_SIDE), len(frames) - 1
    pixels = frames[:, ::stride, ::stride].reshape(len(frames), -1).astype(np.float32)
    distances = np.linalg.norm(pixels - pixels[-1], axis=1)
    noise = np.median(np.linalg.norm(np.diff(pixels[-4:], axis=0), axis=1))
    moving = np.flatnonzero(distances > 1.5 * noise + 0.05 * distances.max())
    if not len(moving) or noise > 0.4 * distances.max():
        return last
    first_idle = int(moving[-1]) + 1
    return first_idle if last - first_idle >= max(3, len(frames) / 8) else last
