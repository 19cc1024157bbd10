"""The wrapper that records each episode for a verifier to score."""

import os
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, SupportsFloat

import gymnasium as gym

from verifier_rl.configs.shaping import Form, ShapingConfig
from verifier_rl.rewards.progress.outcomes import Outcome
from verifier_rl.rewards.protocols import ProgressVerifier
from verifier_rl.wrappers.frame_recorder import FrameRecorder
from verifier_rl.wrappers.live_args import RecordLiveArgs
from verifier_rl.wrappers.reward_spec import RewardSpec, expected_frames
from verifier_rl.wrappers.step_info import KEY, Episode, StepInfo
from verifier_rl.wrappers.task import NO_INSTRUCTION, Success, read_success, warn_of_unknown_outcome
from verifier_rl.wrappers.views import views_of


class ProgressReward[Obs, Act](gym.Wrapper[Obs, Act, Obs, Act], RecordLiveArgs):
    """Record each episode, for `RelabelingReplayBuffer` to add the verifier's progress to its rewards.

    Progress is known only after an episode, so `step` returns the env's own reward and the episode arrives in
    `info["verifier_rl"]`.

    Args:
        env: Any env made with `render_mode="rgb_array"`.
        verifier: A `Verifier`, or any object with `progress(task, frames)`.
        task: What the robot should do. By default, the env's `instruction`.
        success: A key of `info`, or a function of the observation and the info, that is true at the goal. By default,
            `info["is_success"]` or `info["success"]`.
        cameras: Images in the observation, or cameras of one of our envs, to show side by side in place of `render()`.
            By default, those that the verifier was fitted on.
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
        success: Success | None = None,
        cameras: Sequence[str] | None = None,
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
            success=success,
            cameras=cameras,
            weight=weight,
            form=form,
            gamma=gamma,
            frames=frames,
            image_size=image_size,
            record=record,
        )
        gym.Wrapper.__init__(self, env)
        self._views = views_of(env, cameras, *expected_frames(verifier, image_size))
        if task is None and not env.has_wrapper_attr("instruction"):
            raise ValueError(NO_INSTRUCTION)
        shaping = ShapingConfig(weight, form, ShapingConfig.gamma if gamma is None else gamma, frames)
        self.reward_spec = RewardSpec(verifier, shaping, gamma_given=gamma is not None)
        self._task, self._success, self._folder = task, success, record
        self._recorder = FrameRecorder(env, frames, self._views)
        self._outcome: Outcome | None = None
        """Of the running episode. None between episodes."""
        self._observation: object = None
        self._interrupted: Episode | None = None
        self._prefix, self._episodes, self._name = uuid.uuid4().hex[:8], 0, ""

    def name_episodes(self, prefix: str, finished: int) -> None:
        """Name the next rollout `prefix` with the number `finished` + 1, and drop any episode that is running."""
        self._prefix, self._episodes, self._outcome = prefix, finished, None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Obs, dict[str, Any]]:
        """Begin an episode. One that was running is handed over at the next step, as `interrupted`."""
        if self._outcome and self._outcome.rewards:
            self._recorder.record(len(self._outcome.rewards), self._observation, last=True)
            self._interrupted = self._finish(self._outcome, terminated=False)
        observation, info = self.env.reset(seed=seed, options=options)
        self._recorder.record(0, observation)
        previous, self._name = self._name, f"{self._prefix}-{self._episodes + 1:06d}"
        self._outcome = Outcome()
        return observation, {**info, KEY: StepInfo(-1, previous)}

    def step(self, action: Act) -> tuple[Obs, SupportsFloat, bool, bool, dict[str, Any]]:
        """The env's own step, with a `StepInfo` in its info."""
        if (outcome := self._outcome) is None:
            raise gym.error.ResetNeeded("Call reset before step, and again after each episode ends")
        observation, reward, terminated, truncated, info = self.env.step(action)
        step, over = len(outcome.rewards), terminated or truncated
        flag = read_success(self._success, observation, info, over)
        outcome.add(float(reward), flag)
        self._recorder.record(step + 1, observation, last=over)
        episode = self._finish(outcome, bool(terminated)) if over else None
        if episode is not None and episode.rollout.success is None:
            warn_of_unknown_outcome()
        info = {**info, KEY: StepInfo(step, self._name, episode, self._interrupted)}
        if self._success is not None:
            info["is_success"] = bool(flag)
        self._interrupted, self._observation = None, observation
        return observation, reward, terminated, truncated, info

    def _finish(self, outcome: Outcome, terminated: bool) -> Episode:
        self._outcome, self._episodes = None, self._episodes + 1
        steps, frames = self._recorder.frames()
        task = self.get_wrapper_attr("instruction") if self._task is None else self._task
        rollout = outcome.rollout(task, frames, steps, terminated, self._name, self._views.cameras)
        if self._folder is not None:
            rollout.save(Path(self._folder, f"{self._name}.npz"))
        return Episode(rollout, self.reward_spec)
