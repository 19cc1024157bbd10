"""DSRL for many envs, with one copy of the base policy that answers them all in a batch."""

from typing import Any, cast

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from verifier_rl.wrappers.dsrl import FlowPolicy, Steering
from verifier_rl.wrappers.envs.base import Array


class VecDSRL(VecEnvWrapper):
    """Each env of `venv` is `chunked(env, policy.steps, policy.cameras)`, with `ProgressReward` around it if wanted."""

    def __init__(self, venv: VecEnv, policy: FlowPolicy, *, latent: str = "repeated", bound: float = 1.0) -> None:
        self._steering = Steering(policy, venv.observation_space, latent, bound)
        super().__init__(venv, self._steering.observation_space, self._steering.action_space)
        self._instructed = venv.has_attr("instruction")
        self._last: Any = None

    def reset(self) -> VecEnvObs:
        """Reset every env."""
        return self._view(self.venv.reset())

    def step_async(self, actions: Array) -> None:
        """Turn the latents into chunks, in one query of the policy, and start to run them."""
        tasks = self.venv.get_attr("instruction") if self._instructed else [""] * self.num_envs
        self.venv.step_async(self._steering.chunks(self._last, actions, tasks))

    def step_wait(self) -> VecEnvStepReturn:
        """The results of the chunks, as the agent sees them."""
        observations, rewards, dones, infos = self.venv.step_wait()
        for info in infos:
            if "terminal_observation" in info:
                info["terminal_observation"] = self._steering.view(info["terminal_observation"])
        return self._view(observations), rewards, dones, infos

    def _view(self, batch: Any) -> VecEnvObs:
        self._last = batch
        if not self._steering.policy.cameras:
            return cast("VecEnvObs", batch)
        views = [self._steering.view({key: rows[env] for key, rows in batch.items()}) for env in range(self.num_envs)]
        return {key: np.stack([view[key] for view in views]) for key in views[0]}
