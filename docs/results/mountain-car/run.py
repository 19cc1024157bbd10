"""Compare SAC and PPO on MountainCar, with and without a verifier: `python run.py FOLDER`."""

import sys
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecEnv

from verifier_rl import Verifier, compare, fit_verifier, record_demonstrations
from verifier_rl.configs.robot import RobotRun, SacConfig

SAC = SacConfig(
    updates=1,
    n_steps=5,
    warmup=1000,
    batch_size=64,
    critics=2,
    hidden=(64, 64),
    actor_learning_rate=1e-3,
    critic_learning_rate=1e-3,
    tau=0.01,
    discount=0.99,
    initial_temperature=0.02,
    compile=True,
)


def make_env() -> gym.Env[Any, Any]:
    """The stock env with 200 steps, and its state scaled to [-1, 1]."""
    env = gym.make("MountainCarContinuous-v0", render_mode="rgb_array", max_episode_steps=200)
    return gym.wrappers.RescaleObservation(env, -1.0, 1.0)


def ppo(env: VecEnv, seed: int) -> PPO:
    """With noise that lasts for 64 steps."""
    return PPO("MlpPolicy", env, n_steps=1024, learning_rate=1e-3, use_sde=True, sde_sample_freq=64, seed=seed)


if __name__ == "__main__":
    out = Path(sys.argv[1])
    goal: dict[str, Any] = {"task": "drive up to the flag", "success": lambda state, info: state[0] >= 5 / 6}
    if not (out / "verifier").exists():
        record_demonstrations(make_env(), lambda state: np.where(state[1:] > 0, 1, -1), out / "demos", seed=500, **goal)
        fit_verifier(out / "demos", "pixels", out / "verifier")
    shared: dict[str, Any] = {"seeds": range(5), "make_env": make_env, "verifier": Verifier(out / "verifier"), **goal}
    ending: dict[str, Any] = {"evaluation_episodes": 10, "stop_at": 0.8}
    compare(RobotRun(steps=16_384, evaluations=16, every=8, **ending), out / "ppo", learner=ppo, **shared)
    compare(
        RobotRun(steps=20_000, evaluations=20, frames=25, repeatable=True, sac=SAC, **ending), out / "sac", **shared
    )
