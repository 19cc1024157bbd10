"""The wrapper that records each episode for a verifier to score."""

import os
import uuid
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from verifier_rl.configs.shaping import Form, ShapingConfig
from verifier_rl.rewards.protocols import ProgressVerifier
from verifier_rl.rewards.rollouts import Rollout
from verifier_rl.wrappers.frame_recorder import FrameRecorder
from verifier_rl.wrappers.step_info import KEY, Episode, RewardSpec, StepInfo


class ProgressReward(gym.Wrapper[Any, Any, Any, Any]):
    """Record each episode, for `RelabelingReplayBuffer` to add the verifier's progress to its rewards.

    Progress is known only after an episode, so `step` returns the env's own reward and the episode arrives in
    `info["verifier_rl"]`. `task` defaults to the env's `instruction`. `record` is a folder to save rollouts in.
    The other settings are those of `ShapingConfig`.
    """

    def __init__(
        self,
        env: gym.Env[Any, Any],
        verifier: ProgressVerifier,
        *,
        task: str | None = None,
        weight: float = ShapingConfig.weight,
        form: Form = ShapingConfig.form,
        gamma: float = ShapingConfig.gamma,
        frames: int = ShapingConfig.frames,
        record: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(env)
        if not callable(getattr(verifier, "progress", None)):
            raise TypeError(f"The verifier needs a progress(task, frames) method, such as Verifier's: got {verifier!r}")
        if env.render_mode != "rgb_array":
            raise ValueError(f'ProgressReward needs an env made with render_mode="rgb_array", not {env.render_mode!r}')
        if task is None and not env.has_wrapper_attr("instruction"):
            raise ValueError('The env has no `instruction`. Say what it is for: ProgressReward(..., task="...")')
        self._judge = RewardSpec(verifier, ShapingConfig(weight, form, gamma, frames))
        self._task, self._record = task, record
        self._film: FrameRecorder | None = None
        self._rewards: list[float] = []
        self._success: bool | None = None
        self._interrupted: Episode | None = None
        self._name, self._episodes = uuid.uuid4().hex[:8], 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if self._film is not None and self._rewards:
            self._film.record(len(self._rewards), last=True)
            self._interrupted = self._finish(self._film, terminated=False)
        observation, info = self.env.reset(seed=seed, options=options)
        self._film, self._rewards, self._success = FrameRecorder(self.env, self._judge.shaping.frames), [], None
        self._film.record(0)
        return observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if (film := self._film) is None:
            raise gym.error.ResetNeeded("Call reset before step, and again after each episode ends")
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._rewards.append(float(reward))
        self._success = success_flag(info)
        film.record(len(self._rewards), last=terminated or truncated)
        episode = self._finish(film, bool(terminated)) if terminated or truncated else None
        note, self._interrupted = StepInfo(len(self._rewards) - 1, episode, self._interrupted), None
        return observation, reward, terminated, truncated, info | {KEY: note}

    def _finish(self, film: FrameRecorder, terminated: bool) -> Episode:
        self._film, self._episodes = None, self._episodes + 1
        steps, frames = film.frames()
        task = self.get_wrapper_attr("instruction") if self._task is None else self._task
        success = _sparse_success(self._rewards) if self._success is None and terminated else self._success
        name = f"{self._name}-{self._episodes:06d}"
        rollout = Rollout(task, frames, success, steps, np.array(self._rewards), terminated, name)
        if self._record is not None:
            rollout.save(Path(self._record, f"{name}.npz"))
        return Episode(rollout, self._judge)


def success_flag(info: dict[str, Any]) -> bool | None:
    flag = info.get("is_success", info.get("success"))
    return None if flag is None else bool(flag)


def _sparse_success(rewards: list[float]) -> bool | None:
    """For an env with no success flag: a reward that is constant until it rises at the very end marks a success."""
    earlier = set(rewards[:-1]) or {0.0}
    return True if len(earlier) == 1 and rewards[-1] > earlier.pop() else None
