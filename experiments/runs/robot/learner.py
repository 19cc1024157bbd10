"""The learner of a robot run, and its checkpoint."""

from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict

from stable_baselines3 import SAC, HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_wrapper

from verifier_rl.configs.robot import RobotRun
from verifier_rl.experiments.runs.robot.checkpoint import restore_model, write_checkpoint
from verifier_rl.experiments.runs.robot.setup import RobotSetup
from verifier_rl.trainers.buffer import RelabelingReplayBuffer
from verifier_rl.trainers.dsrl_sac import DsrlSAC
from verifier_rl.trainers.sac import EnsembleSAC
from verifier_rl.trainers.vec_progress import VecProgressReward

_LONGEST_EPISODE = 500


class Evaluation(TypedDict):
    """One point of a learning curve."""

    step: int
    success: float
    verifier: dict[str, float]
    """The verifier's health in training at that step."""


def open_learner(config: RobotRun, setup: RobotSetup, env: VecEnv, saved: dict[str, Any] | None) -> BaseAlgorithm:
    """The trainer: a new one, or that of a checkpoint."""
    # Release 0.1.0 trained a user's env by stock SAC.
    stock = saved is not None and saved.get("stock", setup.own_env and not setup.policy)
    model, shaped = _new_learner(config, setup, env, stock), unwrap_vec_wrapper(env, VecProgressReward)
    if saved is not None:
        restore_model(model, saved["model"])
        if isinstance(model, OffPolicyAlgorithm):
            model.replay_buffer, saved["buffer"].device = saved["buffer"], model.device
        if isinstance(saved["buffer"], HerReplayBuffer):
            saved["buffer"].set_env(env)
            saved["buffer"].truncate_last_trajectory()
        if isinstance(shaped, VecProgressReward):
            shaped.shaper.live.refit = saved["refit"]
        if model.num_timesteps:  # The same seed would replay the first episodes.
            model.set_random_seed((config.seed + 1000 * model.num_timesteps) % 2**31)
    if isinstance(shaped, VecProgressReward):
        live = shaped.shaper.live
        live.shaping = replace(live.shaping, gamma=vars(model)["gamma"], frames=config.frames)
    return model


def _new_learner(config: RobotRun, setup: RobotSetup, env: VecEnv, stock: bool) -> BaseAlgorithm:
    # Env n is seeded with seed + n, so runs' seeds are kept apart.
    seed = 1000 * config.seed
    if setup.learner is not None:
        model = setup.learner(env, seed)
        # It learns only from whole rollouts, and would otherwise be credited with steps that it had not yet taken.
        rollout = model.n_steps * config.envs * setup.chunk if isinstance(model, OnPolicyAlgorithm) else None
        if rollout and config.steps % (rollout * config.evaluations):
            raise ValueError(f"Make steps / evaluations a multiple of {rollout}, the steps in the learner's rollout")
        return model
    demonstration_steps = config.demos * config.fit_rollouts * (config.episode_steps or _LONGEST_EPISODE)
    size = (config.steps + demonstration_steps) // setup.chunk + config.envs
    settings: dict[str, Any] = {"seed": seed, "buffer_size": size}
    if setup.verifier is not None:
        settings |= {
            "replay_buffer_class": RelabelingReplayBuffer,
            "replay_buffer_kwargs": {"repeatable": config.repeatable, "refit": config.refit},
        }
    sac, gamma = config.sac, config.sac.discount**setup.chunk
    if not stock:
        return (DsrlSAC if setup.policy else EnsembleSAC).build(env, sac, gamma, **settings)
    settings |= {"learning_starts": sac.warmup, "gradient_steps": sac.updates * config.envs, "n_steps": sac.n_steps}
    networks = "MultiInputPolicy" if hasattr(env.observation_space, "spaces") else "MlpPolicy"
    return SAC(networks, env, batch_size=sac.batch_size, gamma=gamma, **settings)


def save_checkpoint(model: BaseAlgorithm, out: Path, **more: object) -> None:
    """With a per-step reward's refit."""
    shaped = model.env and unwrap_vec_wrapper(model.env, VecProgressReward)
    refit = shaped.shaper.live.refit if isinstance(shaped, VecProgressReward) else None
    write_checkpoint(out, model, refit=refit, stock=type(model) is SAC, **more)
