"""The SAC learner of a robot run, and its checkpoint."""

import io
import pickle
from pathlib import Path
from typing import Any

from stable_baselines3 import SAC
from stable_baselines3.common.vec_env import VecEnv

from verifier_rl.configs.robot import RobotRun
from verifier_rl.experiments.runs.robot.setup import RobotSetup
from verifier_rl.rewards.storage import check_version, replacing
from verifier_rl.trainers.buffer import RelabelingReplayBuffer
from verifier_rl.trainers.dsrl_sac import DsrlSAC

FORMAT_VERSION = 1
CHECKPOINT = "checkpoint.pkl"


def open_learner(config: RobotRun, setup: RobotSetup, env: VecEnv, out: Path) -> tuple[Any, list[dict[str, Any]]]:
    """The trainer and its evaluations so far, from the checkpoint if there is one."""
    if (out / CHECKPOINT).exists():
        with (out / CHECKPOINT).open("rb") as file:
            saved = pickle.load(file)
        check_version(out / CHECKPOINT, saved["format_version"], FORMAT_VERSION)
        model: Any = (DsrlSAC if setup.policy else SAC).load(io.BytesIO(saved["model"]), env)
        model.replay_buffer, saved["buffer"].device = saved["buffer"], model.device
        # The same seed would replay the first episodes.
        model.set_random_seed(config.seed + 1000 * model.num_timesteps)
        return model, saved["curve"]
    # Env n is seeded with seed + n, so runs' seeds are kept apart.
    settings: dict[str, Any] = {"seed": 1000 * config.seed, "buffer_size": config.steps // setup.chunk + config.envs}
    if setup.verifier is not None:
        settings |= {
            "replay_buffer_class": RelabelingReplayBuffer,
            "replay_buffer_kwargs": {"repeatable": config.repeatable},
        }
    if setup.policy:
        return DsrlSAC.build(env, config.sac, config.sac.discount**setup.chunk, **settings), []
    sac, keyed = config.sac, hasattr(env.observation_space, "spaces")
    settings |= {"gamma": sac.discount, "learning_starts": sac.warmup, "gradient_steps": sac.updates * config.envs}
    return SAC("MultiInputPolicy" if keyed else "MlpPolicy", env, batch_size=sac.batch_size, **settings), []


def save_checkpoint(model: Any, curve: list[dict[str, Any]], out: Path) -> None:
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
