"""The per-step reward for Stable-Baselines3's vector envs."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from verifier_rl.configs.shaping import Form, ShapingConfig
from verifier_rl.rewards.errors import needs_extra
from verifier_rl.rewards.progress.live import LiveProgress
from verifier_rl.rewards.protocols import ProgressVerifier
from verifier_rl.rewards.scoring.evidence import Frame
from verifier_rl.wrappers.reward_spec import expected_frames
from verifier_rl.wrappers.step_progress import EnvStep, StepShaper
from verifier_rl.wrappers.task import NO_INSTRUCTION, Success
from verifier_rl.wrappers.views import Views

with needs_extra("sac"):
    from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
    from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn


class VecProgressReward(VecEnvWrapper):
    """`StepProgressReward` for an SB3 vector env, with one batch for each step. It takes the same keywords.

    SB3 resets an env at once, so an episode's last state cannot be rendered, and gets the score of the one before.

    Example:
        ```python
        PPO("MultiInputPolicy", VecProgressReward(make_vec_env("verifier_rl/Fetch-v0", 8), verifier)).learn(100_000)
        ```
    """

    def __init__(
        self,
        venv: VecEnv,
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
        super().__init__(venv)
        views = Views(venv.observation_space, cameras, *expected_frames(verifier, None), draws=False)
        if not views.cameras and venv.render_mode != "rgb_array":
            raise ValueError(f'A verifier needs envs made with render_mode="rgb_array", not {venv.render_mode!r}')
        if task is None and not venv.has_attr("instruction"):
            raise ValueError(NO_INSTRUCTION)
        live = LiveProgress(verifier, ShapingConfig(weight, form, gamma), every, refit)
        self.shaper, self._task = StepShaper(live, views, success), task

    def reset(self) -> VecEnvObs:
        """Begin an episode in every env."""
        observations = self.venv.reset()
        self._begin(range(self.num_envs), observations, self.shaper.looking(self.venv.get_images))
        return observations

    def step_wait(self) -> VecEnvStepReturn:
        """The envs' step, with the shaped rewards. Each info has the env's own, as `env_reward`."""
        observations, rewards, dones, infos = self.venv.step_wait()
        look, steps, shaped = self.shaper.looking(self.venv.get_images), {}, rewards.copy()
        for env, (done, info) in enumerate(zip(dones.tolist(), infos, strict=True)):
            truncated = done and bool(info.get("TimeLimit.truncated"))
            seen = info["terminal_observation"] if done else _one(observations, env)
            steps[env] = EnvStep(seen, float(rewards[env]), done and not truncated, truncated, info, visible=not done)
            info["env_reward"] = steps[env].reward
        for env, bonus in self.shaper.bonuses(steps, look).items():
            shaped[env] += bonus
        if dones.any():
            self._begin(dones.nonzero()[0].tolist(), observations, look)
        return observations, shaped, dones, infos

    def _begin(self, envs: Iterable[int], observations: VecEnvObs, look: Callable[[int, Any], Frame]) -> None:
        tasks = [self._task] * self.num_envs if self._task else self.venv.get_attr("instruction")
        self.shaper.begin({env: _one(observations, env) for env in envs}, tasks, look)


def _one(observations: VecEnvObs, env: int) -> Any:
    if isinstance(observations, dict):
        return {key: rows[env] for key, rows in observations.items()}
    return tuple(rows[env] for rows in observations) if isinstance(observations, tuple) else observations[env]
