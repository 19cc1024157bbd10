"""Run a chunk of actions per step, and look through cameras only between chunks."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.utils import RecordConstructorArgs

from verifier_rl.configs.checks import check_int
from verifier_rl.wrappers.envs.base import Array, Observation
from verifier_rl.wrappers.step_info import success_flag


class ActionChunks[Obs](gym.Wrapper[Obs, Array, Obs, Array], RecordConstructorArgs):
    """The action is `steps` of the env's actions. As in DSRL, a chunk costs 1 unless it ends the episode in success.

    An episode ends when the env ends it or reports success in `info`. The env's reward is in `info["env_reward"]`.
    """

    def __init__(self, env: gym.Env[Obs, Array], steps: int) -> None:
        RecordConstructorArgs.__init__(self, steps=steps)
        gym.Wrapper.__init__(self, env)
        check_int("steps", steps, 1)
        if not isinstance(env.action_space, spaces.Box):
            raise ValueError(f"Action chunks need a Box action space, not {env.action_space}")
        self._limits = env.action_space.low, env.action_space.high
        self.action_space = gym.vector.utils.batch_space(env.action_space, steps)

    def step(self, action: Array) -> tuple[Obs, float, bool, bool, dict[str, Any]]:
        """Run the chunk, or as much of it as the episode lasts."""
        total = 0.0
        for single in np.clip(action, *self._limits):
            observation, reward, terminated, truncated, info = self.env.step(single)
            total += float(reward)
            flag = success_flag(info)
            success = bool(flag)
            if success or terminated or truncated:
                break
        if terminated and flag is None:
            raise ValueError('The env ended an episode without info["is_success"], which DSRL\'s reward is made from')
        return observation, success - 1.0, terminated or success, truncated, info | {"env_reward": total}


class HeldActions[Obs](gym.Wrapper[Obs, Array, Obs, Array], RecordConstructorArgs):
    """Repeat each action for `steps` of the env's steps, as one of `ActionChunks`' chunks."""

    def __init__(self, env: gym.Env[Obs, Array], steps: int) -> None:
        RecordConstructorArgs.__init__(self, steps=steps)
        gym.Wrapper.__init__(self, env)
        self._chunks, self._steps = ActionChunks(env, steps), steps

    def step(self, action: Array) -> tuple[Obs, float, bool, bool, dict[str, Any]]:
        """The chunk's result: a reward of -1, or 0 on success."""
        return self._chunks.step(np.repeat(action[None], self._steps, axis=0))


class Cameras(gym.ObservationWrapper[Observation, Array, Observation], RecordConstructorArgs):
    """Add the named cameras' upright images to each observation of a LIBERO or Fetch env."""

    def __init__(self, env: gym.Env[Observation, Array], names: Sequence[str], size: int = 256) -> None:
        RecordConstructorArgs.__init__(self, names=names, size=size)
        gym.ObservationWrapper.__init__(self, env)
        self._names, self._size, self._camera = names, size, env.get_wrapper_attr("camera")
        images = {name: spaces.Box(0, 255, (size, size, 3), np.uint8) for name in names}
        assert isinstance(env.observation_space, spaces.Dict)
        self.observation_space = spaces.Dict({**env.observation_space.spaces, **images})

    def observation(self, observation: Observation) -> Observation:
        """The observation with an image for each camera."""
        return observation | {name: self._camera(name, self._size) for name in self._names}
