"""Wrappers whose `step` returns the shaped reward, for any learner."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import iterate

from verifier_rl.configs.shaping import Form, ShapingConfig
from verifier_rl.rewards.progress.live import LiveProgress, Step
from verifier_rl.rewards.protocols import ProgressVerifier
from verifier_rl.rewards.scoring.evidence import Floats, Frame
from verifier_rl.wrappers.live_args import RecordLiveArgs
from verifier_rl.wrappers.reward_spec import expected_frames
from verifier_rl.wrappers.task import NO_INSTRUCTION, Success, read_success, warn_of_unknown_outcome
from verifier_rl.wrappers.views import Views, views_of


class EnvStep(NamedTuple):
    """What one env's step returned. `visible` is false if the env has since been reset, and renders a new episode."""

    observation: Any
    reward: float
    terminated: bool
    truncated: bool
    info: Mapping[str, Any]
    visible: bool = True


class StepShaper:
    """What the per-step wrappers share. `look` gives an env's frame, from its index and its observation."""

    def __init__(self, live: LiveProgress, views: Views, success: Success | None) -> None:
        self.live, self._views, self._success = live, views, success

    def looking(self, render: Callable[[], Sequence[object]]) -> Callable[[int, Any], Frame]:
        """A `look` for one moment of a vector env, which renders at most once."""
        views, rendered = self._views, cache(render)
        return lambda env, seen: views.of_observation(seen) if views.cameras else views.shrunk(rendered()[env])

    def begin(self, observations: Mapping[int, Any], tasks: Sequence[str], look: Callable[[int, Any], Frame]) -> None:
        """Begin an episode in each of these envs."""
        self.live.begin({env: (tasks[env], look(env, seen)) for env, seen in observations.items()})

    def bonuses(self, steps: Mapping[int, EnvStep], look: Callable[[int, Any], Frame]) -> dict[int, float]:
        """What the verifier adds to each of these envs' rewards."""
        seen = {}
        for env, step in steps.items():
            over = step.terminated or step.truncated
            scored = (over or self.live.wants_frame(env)) and (step.visible or self._views.observed)
            flag = read_success(self._success, step.observation, step.info, over)
            frame = look(env, step.observation) if scored else None
            seen[env] = Step(frame, step.reward, flag, step.terminated, step.truncated)
        results = self.live.step(seen)
        if any(success is None and not self.live.is_running(env) for env, (_, success) in results.items()):
            warn_of_unknown_outcome()
        return {env: bonus for env, (bonus, _) in results.items()}


class StepProgressReward[Obs, Act](gym.Wrapper[Obs, Act, Obs, Act], RecordLiveArgs):
    """Add the verifier's progress to the reward that `step` returns, so that any learner can train on it.

    The env's own reward is in `info["env_reward"]`. If the verifier fails three times running, `step` raises
    `VerifierError`. For several envs, `VectorProgressReward` and `VecProgressReward` score all of them in one batch.

    Args:
        env: Any env made with `render_mode="rgb_array"`.
        verifier: A `Verifier`, or any object with `progress(task, frames)`.
        task: What the robot should do. By default, the env's `instruction`.
        success: A key of `info`, or a function of the observation and the info, that is true at the goal. By default,
            `info["is_success"]` or `info["success"]`.
        cameras: Images in the observation to show side by side, in place of `render()`. By default, those that the
            verifier was fitted on.
        weight: The size of the shaping, the paper's λ.
        form: How progress becomes reward: see `ShapingConfig`. Any but "paper".
        gamma: The learner's discount.
        every: Score one step in this many, and count progress as unchanged in between.
        refit: Let a fitted verifier learn from this wrapper's episodes. So evaluate on another env.

    Example:
        ```python
        env = gym.make("MountainCarContinuous-v0", render_mode="rgb_array")
        env = StepProgressReward(env, verifier, task="reach the flag", success=lambda state, info: state[0] >= 0.45)
        PPO("MlpPolicy", env).learn(50_000)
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
        gamma: float = ShapingConfig.gamma,
        every: int = 1,
        refit: bool = True,
    ) -> None:
        shaping = {"weight": weight, "form": form, "gamma": gamma, "every": every, "refit": refit}
        RecordLiveArgs.__init__(self, verifier=verifier, task=task, success=success, cameras=cameras, **shaping)
        gym.Wrapper.__init__(self, env)
        self._views, self._task = views_of(env, cameras, *expected_frames(verifier, None)), task
        if task is None and not env.has_wrapper_attr("instruction"):
            raise ValueError(NO_INSTRUCTION)
        live = LiveProgress(verifier, ShapingConfig(weight, form, gamma), every, refit)
        self.shaper = StepShaper(live, self._views, success)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Obs, dict[str, Any]]:
        """Begin an episode."""
        observation, info = self.env.reset(seed=seed, options=options)
        self.shaper.begin({0: observation}, [self._task or self.get_wrapper_attr("instruction")], self._look)
        return observation, info

    def step(self, action: Act) -> tuple[Obs, SupportsFloat, bool, bool, dict[str, Any]]:
        """The env's step, with the shaped reward."""
        if not self.shaper.live.is_running(0):
            raise gym.error.ResetNeeded("Call reset before step, and again after each episode ends")
        observation, reward, terminated, truncated, info = self.env.step(action)
        step = EnvStep(observation, float(reward), bool(terminated), bool(truncated), info)
        bonus = self.shaper.bonuses({0: step}, self._look)[0]
        return observation, step.reward + bonus, terminated, truncated, info | {"env_reward": step.reward}

    def _look(self, env: int, observation: Obs) -> Frame:
        return self._views.of_env(self.env, observation)


class VectorProgressReward(gym.vector.VectorWrapper):
    """`StepProgressReward` for a Gymnasium vector env, with one batch for each step. It takes the same keywords.

    Under `SAME_STEP` autoreset an episode's last state cannot be rendered, so it gets the score of the one before.

    Example:
        ```python
        envs = VectorProgressReward(gym.make_vec("verifier_rl/Fetch-v0", 8), verifier, gamma=0.98)
        ```
    """

    def __init__(
        self,
        env: gym.vector.VectorEnv[Any, Any, Any],
        verifier: ProgressVerifier,
        *,
        task: str | None = None,
        success: Success | None = None,
        cameras: Sequence[str] | None = None,
        weight: float = ShapingConfig.weight,
        form: Form = ShapingConfig.form,
        gamma: float = ShapingConfig.gamma,
        every: int = 1,
        refit: bool = True,
    ) -> None:
        super().__init__(env)
        views = Views(env.single_observation_space, cameras, *expected_frames(verifier, None), draws=False)
        if not views.cameras and env.render_mode != "rgb_array":
            raise ValueError(f'A verifier needs envs made with render_mode="rgb_array", not {env.render_mode!r}')
        live = LiveProgress(verifier, ShapingConfig(weight, form, gamma), every, refit)
        self.shaper, self._task = StepShaper(live, views, success), task
        self._resets_at_once = env.metadata.get("autoreset_mode") == gym.vector.AutoresetMode.SAME_STEP

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Begin an episode in every env, or in those of the `reset_mask` option."""
        chosen = np.flatnonzero((options or {}).get("reset_mask", np.ones(self.num_envs))).tolist()
        observations, infos = self.env.reset(seed=seed, options=options)
        self._begin(chosen, list(iterate(self.observation_space, observations)), self.shaper.looking(self._rendered))
        return observations, infos

    def step(self, actions: Any) -> tuple[Any, Floats, Any, Any, dict[str, Any]]:
        """The envs' step, with the shaped rewards. Their own are in `infos["env_reward"]`."""
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        each, look = list(iterate(self.observation_space, observations)), self.shaper.looking(self._rendered)
        steps, starting = {}, []
        for env in range(self.num_envs):
            if not self.shaper.live.is_running(env):  # This step only reset it.
                starting.append(env)
                continue
            step = EnvStep(
                each[env], float(rewards[env]), bool(terminated[env]), bool(truncated[env]), _one(infos, env)
            )
            if self._resets_at_once and (step.terminated or step.truncated):
                last_info = step.info.get("final_info", {})
                step = step._replace(observation=step.info["final_obs"], info=last_info, visible=False)
                starting.append(env)
            steps[env] = step
        shaped = np.array(rewards, float)
        for env, bonus in self.shaper.bonuses(steps, look).items():
            shaped[env] += bonus
        self._begin(starting, each, look)
        own = {"env_reward": rewards, "_env_reward": np.ones(self.num_envs, bool)}
        return observations, shaped, terminated, truncated, infos | own

    def _rendered(self) -> Sequence[object]:
        return self.env.render() or ()

    def _begin(self, envs: list[int], observations: Sequence[Any], look: Callable[[int, Any], Frame]) -> None:
        if not envs:
            return
        try:
            base: Any = self.unwrapped
            tasks = [self._task] * self.num_envs if self._task else base.get_attr("instruction")
        except AttributeError as error:
            raise ValueError(NO_INSTRUCTION) from error
        self.shaper.begin({env: observations[env] for env in envs}, tasks, look)


def _one(infos: Mapping[str, Any], env: int) -> dict[str, Any]:
    """One env's info, out of a vector env's."""
    present = [key for key in infos if f"_{key}" in infos and infos[f"_{key}"][env]]
    return {key: _one(infos[key], env) if isinstance(infos[key], dict) else infos[key][env] for key in present}
