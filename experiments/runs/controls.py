"""Stand-ins for a verifier, to compare it with: a random ranking, a clock, an oracle, and a hand-written reward."""

from collections.abc import Sequence
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from verifier_rl.rewards.scoring.evidence import Frame, digest
from verifier_rl.rewards.scoring.ranking import Ranking
from verifier_rl.wrappers.envs.fetch import FetchEnv


class RandomRanker:
    """Ranks at random, and the same group always alike."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def rank(self, task: str, candidates: Sequence[str]) -> Ranking:
        """Uniform random scores."""
        rng = np.random.default_rng([self._seed, digest((task, *candidates))])
        return Ranking(rng.random(len(candidates)).tolist(), 0)


class Clock:
    """Counts frames and ignores their pixels."""

    def progress(self, task: str, frames: Sequence[Frame]) -> list[float]:
        """From 0 to 1 in even steps."""
        return list(np.linspace(0, 1, len(frames)))


class Oracle:
    """Reads the progress that `StateFrames` wrote into each frame."""

    def progress(self, task: str, frames: Sequence[Frame]) -> list[float]:
        """Each frame's brightness."""
        return [frame.item(0) / 255 for frame in frames]


class StateFrames(gym.Wrapper[Any, Any, Any, Any]):
    """Renders one pixel. On Fetch its brightness is the true progress: half for reaching, half for carrying."""

    def render(self) -> Any:
        """The one pixel."""
        progress = 0.0
        if isinstance(self.unwrapped, FetchEnv):
            state = self.unwrapped.shown()
            reach, carry = (np.linalg.norm(state[name] - state["block"]) for name in ("hand", "goal"))
            progress = 1 - (np.tanh(reach / 0.12) + np.tanh(carry / 0.25)) / 2
        return np.full((1, 1, 3), round(255 * progress), np.uint8)


class HandWrittenReward(gym.Wrapper[Any, Any, Any, Any]):
    """Adds Meta-World's dense reward as the `cost` form adds progress: weight × (reward − 1), and 0 on success."""

    def __init__(self, env: gym.Env[Any, Any], weight: float) -> None:
        super().__init__(env)
        self._weight = weight

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """The env's step, with that reward added."""
        observation, reward, terminated, truncated, info = self.env.step(action)
        bonus = 0 if info["is_success"] else self._weight * (info["dense_reward"] - 1)
        return observation, float(reward) + bonus, terminated, truncated, info
