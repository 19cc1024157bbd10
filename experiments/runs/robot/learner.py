"""The SAC learner of a robot run, and its checkpoint."""

import io
import pickle
from pathlib import Path
from typing import Any, TypedDict

from stable_baselines3 import SAC
from stable_baselines3.common.vec_env import VecEnv

from verifier_rl.configs.robot import RobotRun
from verifier_rl.experiments.runs.robot.setup import RobotSetup
from verifier_rl.rewards.storage import check_version, replacing
from verifier_rl.trainers.buffer import RelabelingReplayBuffer
from verifier_rl.trainers.dsrl_sac import DsrlSAC
from verifier_rl.trainers.sac import EnsembleSAC

FORMAT_VERSION = 1
CHECKPOINT = "checkpoint.pkl"
_LONGEST_EPISODE = 500


class Evaluation(TypedDict):
    """One point of a learning curve."""

    step: int
    success: float
    verifier: dict[str, float]
    """The verifier's health in training at that step."""


def open_learner(config: RobotRun, setup: RobotSetup, env: VecEnv, out: Path) -> tuple[SAC, list[Evaluation]]:
    """The trainer and its evaluations so far, from the checkpoint if there is one."""
    ours = DsrlSAC if setup.policy else EnsembleSAC
    stock = setup.own_env and not setup.policy
    if (out / CHECKPOINT).exists():
        with (out / CHECKPOINT).open("rb") as file:
            saved = pickle.load(file)
        check_version(out / CHECKPOINT, saved["format_version"], FORMAT_VERSION)
        model = (SAC if stock else ours).load(io.BytesIO(saved["model"]), env)
        model.replay_buffer, saved["buffer"].device = saved["buffer"], model.device
        # The same seed would replay the first episodes.
        model.set_random_seed(config.seed + 1000 * model.num_timesteps)
        return model, saved["curve"]
    demonstration_steps = config.demos * config.fit_rollouts * (config.episode_steps or _LONGEST_EPISODE)
    size = (config.steps + demonstration_steps) // setup.chunk + config.envs
    # Env n is seeded with seed + n, so runs' seeds are kept apart.
    settings: dict[str, Any] = {"seed": 1000 * config.seed, "buffer_size": size}
    if setup.verifier is not None:
        settings |= {
            "replay_buffer_class": RelabelingReplayBuffer,
            "replay_buffer_kwargs": {"repeatable": config.repeatable, "refit": config.refit},
        }
    sac, keyed = config.sac, hasattr(env.observation_space, "spaces")
    gamma = sac.discount**setup.chunk
    if not stock:
        return ours.build(env, sac, gamma, **settings), []
    settings |= {"learning_starts": sac.warmup, "gradient_steps": sac.updates * config.envs, "n_steps": sac.n_steps}
    return SAC(
        "MultiInputPolicy" if keyed else "MlpPolicy", env, batch_size=sac.batch_size, gamma=gamma, **settings
    ), []


def save_checkpoint(model: SAC, curve: list[Evaluation], out: Path) -> None:
    """One file, so that the model, the buffer with its pending episodes, and the curve always belong together."""
    model.save(weights := io.BytesIO())
    saved = {
        "format_version": FORMAT_VERSION,
        "model": weights.getvalue(),
        "buffer": model.replay_buffer,
        "curve": curve,
    }
    with replacing(out / CHECKPOINT) as partial_path, partial_path.open("wb") as file:
        pickle.dump(saved, file, protocol=5)
