"""Put a run's scripted demonstrations, with their actions, into its replay buffer."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from stable_baselines3 import SAC

from verifier_rl.configs.robot import RobotRun
from verifier_rl.experiments.runs.robot.setup import Env, RobotSetup, first_demonstration_seed
from verifier_rl.rewards.scoring.evidence import Floats
from verifier_rl.trainers.buffer import RelabelingReplayBuffer
from verifier_rl.wrappers.envs.base import Array
from verifier_rl.wrappers.scripted import ROLLOUT_NOISE, script


class _Scripted(gym.Wrapper[Array, Array, Array, Array]):
    """Takes the script's action at each step, whatever it is given, and lists those that it took."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self.taken: list[Floats] = []

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._script = script(self.env, observation, seed or 0, ROLLOUT_NOISE)
        self._next = next(self._script)
        return observation, info

    def step(self, action: Array) -> tuple[Array, SupportsFloat, bool, bool, dict[str, Any]]:
        self.taken.append(self._next)
        result = self.env.step(self._next)
        self._next = self._script.send(result[0])
        return result


def store_demonstrations(model: SAC, setup: RobotSetup, config: RobotRun) -> int:
    """Store the episodes that a verifier would be fitted on, and return their env steps.

    A held action stands for the mean of the script's, which moves the gripper as far.
    """
    buffer, scripted = model.replay_buffer, _Scripted(setup.make_env())
    assert buffer is not None
    if isinstance(buffer, RelabelingReplayBuffer) and model.env is not None:
        buffer.attach(model.env, model.gamma, model.n_steps)
    with setup.wrapped(scripted) as env:
        for number in range(config.fit_rollouts):
            observation, _ = env.reset(seed=first_demonstration_seed(config) + number)
            over = False
            while not over:
                before = len(scripted.taken)
                following, reward, terminated, truncated, info = env.step(np.zeros(env.action_space.shape or ()))
                action, over = np.mean(scripted.taken[before:], axis=0), terminated or truncated
                info["TimeLimit.truncated"] = truncated and not terminated
                buffer.add(
                    observation[None], following[None], action[None], np.array([reward]), np.array([over]), [info]
                )
                observation = following
    return len(scripted.taken)
