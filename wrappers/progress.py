"""The wrapper that records each episode for a verifier to score."""

import math
import os
import uuid
from pathlib import Path
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from verifier_rl.configs.checks import check_int
from verifier_rl.configs.shaping import Form, ShapingConfig
from verifier_rl.configs.verifier import VerifierConfig
from verifier_rl.rewards.protocols import ProgressVerifier
from verifier_rl.rewards.rollouts import Rollout
from verifier_rl.rewards.verifier import Verifier
from verifier_rl.wrappers.frame_recorder import FrameRecorder
from verifier_rl.wrappers.live_args import RecordLiveArgs
from verifier_rl.wrappers.reward_spec import RewardSpec, is_progress_verifier
from verifier_rl.wrappers.step_info import KEY, Episode, StepInfo, success_flag


class ProgressReward[Obs, Act](gym.Wrapper[Obs, Act, Obs, Act], RecordLiveArgs):
    """Record each episode, for `RelabelingReplayBuffer` to add the verifier's progress to its rewards.

    Progress is known only after an episode, so `step` returns the env's own reward and the episode arrives in
    `info["verifier_rl"]`.

    Args:
        env: Any env made with `render_mode="rgb_array"`.
        verifier: A `Verifier`, or any object with `progress(task, frames)`.
        task: What the robot should do. By default, the env's `instruction`.
        weight: The size of the shaping, the paper's λ.
        form: How progress becomes reward: see `ShapingConfig`.
        gamma: The discount for `episode.relabel()`, by default 0.99. Under an SB3 trainer, the trainer's is used.
        frames: How many frames of each episode are scored.
        image_size: Larger frames shrink to this many pixels on their longer side when they are taken. By default,
            the `image_size` of a `Verifier`, or else 512.
        record: A folder to save each rollout in.

    Example:
        ```python
        env = ProgressReward(gym.make("verifier_rl/Fetch-v0"), Verifier("my-verifier"))
        SAC("MultiInputPolicy", env, replay_buffer_class=RelabelingReplayBuffer).learn(100_000)
        ```
    """

    def __init__(
        self,
        env: gym.Env[Obs, Act],
        verifier: ProgressVerifier,
        *,
        task: str | None = None,
        weight: float = ShapingConfig.weight,
        form: Form = ShapingConfig.form,
        gamma: float | None = None,
        frames: int = ShapingConfig.frames,
        image_size: int | None = None,
        record: str | os.PathLike[str] | None = None,
    ) -> None:
        RecordLiveArgs.__init__(
            self,
            verifier=verifier,
            task=task,
            weight=weight,
            form=form,
            gamma=gamma,
            frames=frames,
            image_size=image_size,
            record=record,
        )
        gym.Wrapper.__init__(self, env)
        if not is_progress_verifier(verifier):
            raise TypeError(f"The verifier needs a progress(task, frames) method, such as Verifier's: got {verifier!r}")
        if env.render_mode != "rgb_array":
            raise ValueError(f'ProgressReward needs an env made with render_mode="rgb_array", not {env.render_mode!r}')
        if task is None and not env.has_wrapper_attr("instruction"):
            raise ValueError('The env has no `instruction`. Say what it is for: ProgressReward(..., task="...")')
        if image_size is None:
            image_size = verifier.config.image_size if isinstance(verifier, Verifier) else VerifierConfig.image_size
        check_int("image_size", image_size, 1)
        shaping = ShapingConfig(weight, form, ShapingConfig.gamma if gamma is None else gamma, frames)
        self.reward_spec = RewardSpec(verifier, shaping, gamma_given=gamma is not None)
        self._task, self._folder = task, record
        self._recorder = FrameRecorder(env, frames, image_size)
        self._rewards: list[float] | None = None
        """Of the running episode. None between episodes."""
        self._success: bool | None = None
        self._goal_step: int | None = None
        self._interrupted: Episode | None = None
        self._prefix, self._episodes, self._name = uuid.uuid4().hex[:8], 0, ""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Obs, dict[str, Any]]:
        """Begin an episode. One that was running is handed over at the next step, as `interrupted`."""
        if self._rewards:
            self._recorder.record(len(self._rewards), last=True)
            self._interrupted = self._finish(self._rewards, terminated=False)
        observation, info = self.env.reset(seed=seed, options=options)
        self._recorder.record(0)
        previous, self._name = self._name, f"{self._prefix}-{self._episodes + 1:06d}"
        self._rewards, self._success, self._goal_step = [], None, None
        return observation, {**info, KEY: StepInfo(-1, previous)}

    def step(self, action: Act) -> tuple[Obs, SupportsFloat, bool, bool, dict[str, Any]]:
        """The env's own step, with a `StepInfo` in its info."""
        if (rewards := self._rewards) is None:
            raise gym.error.ResetNeeded("Call reset before step, and again after each episode ends")
        observation, reward, terminated, truncated, info = self.env.step(action)
        step, over = len(rewards), terminated or truncated
        if not math.isfinite(number := float(reward)):
            raise ValueError(f"The env's reward at step {step} of its episode is {number}")
        self._success = success_flag(info)
        self._goal_step = (self._goal_step or step + 1) if self._success else None
        rewards.append(number)
        self._recorder.record(step + 1, last=over)
        episode = self._finish(rewards, bool(terminated)) if over else None
        info = {**info, KEY: StepInfo(step, self._name, episode, self._interrupted)}
        self._interrupted = None
        return observation, reward, terminated, truncated, info

    def _finish(self, rewards: list[float], terminated: bool) -> Episode:
        self._rewards, self._episodes = None, self._episodes + 1
        steps, frames = self._recorder.frames()
        task = self.get_wrapper_attr("instruction") if self._task is None else self._task
        success = _sparse_success(rewards) if self._success is None and terminated else self._success
        rollout = Rollout(task, frames, success, steps, np.array(rewards), terminated, self._name, self._goal_step)
        if self._folder is not None:
            rollout.save(Path(self._folder, f"{self._name}.npz"))
        return Episode(rollout, self.reward_spec)


def _sparse_success(rewards: list[float]) -> bool | None:
    """For an env with no success flag: a reward that is constant until it rises at the very end marks a success."""
    earlier = set(rewards[:-1]) or {0.0}
    return True if len(earlier) == 1 and rewards[-1] > earlier.pop() else None
