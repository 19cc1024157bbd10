"""Dense rewards for reinforcement learning from a language or vision-language model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import gymnasium
import wrapt

if TYPE_CHECKING:
    from verifier_rl.configs.rubrics import Rubric as Rubric
    from verifier_rl.configs.verifier import VerifierConfig as VerifierConfig
    from verifier_rl.experiments.audit import audit_verifier as audit_verifier
    from verifier_rl.experiments.compare import compare as compare
    from verifier_rl.experiments.runs.robot.evaluation import evaluate as evaluate
    from verifier_rl.rewards.errors import UnknownTaskError as UnknownTaskError
    from verifier_rl.rewards.errors import VerifierError as VerifierError
    from verifier_rl.rewards.groups.reward import group_reward as group_reward
    from verifier_rl.rewards.groups.reward import group_reward_async as group_reward_async
    from verifier_rl.rewards.rollouts import Rollout as Rollout
    from verifier_rl.rewards.verifier import Verifier as Verifier
    from verifier_rl.trainers.buffer import RelabelingReplayBuffer as RelabelingReplayBuffer
    from verifier_rl.trainers.demonstrations import add_demonstrations as add_demonstrations
    from verifier_rl.trainers.fit import fit_verifier as fit_verifier
    from verifier_rl.trainers.grpo.reward import VerifierReward as VerifierReward
    from verifier_rl.trainers.grpo.reward import verifier_reward as verifier_reward
    from verifier_rl.trainers.vec_progress import VecProgressReward as VecProgressReward
    from verifier_rl.wrappers.demonstrations import record_demonstrations as record_demonstrations
    from verifier_rl.wrappers.dsrl import DSRL as DSRL
    from verifier_rl.wrappers.progress import ProgressReward as ProgressReward
    from verifier_rl.wrappers.step_progress import StepProgressReward as StepProgressReward
    from verifier_rl.wrappers.step_progress import VectorProgressReward as VectorProgressReward

# Each name loads on first use, so that importing the package loads no heavy framework.
_HOMES = {
    "DSRL": "wrappers.dsrl",
    "ProgressReward": "wrappers.progress",
    "RelabelingReplayBuffer": "trainers.buffer",
    "Rollout": "rewards.rollouts",
    "Rubric": "configs.rubrics",
    "StepProgressReward": "wrappers.step_progress",
    "UnknownTaskError": "rewards.errors",
    "VecProgressReward": "trainers.vec_progress",
    "VectorProgressReward": "wrappers.step_progress",
    "Verifier": "rewards.verifier",
    "VerifierConfig": "configs.verifier",
    "VerifierError": "rewards.errors",
    "VerifierReward": "trainers.grpo.reward",
    "add_demonstrations": "trainers.demonstrations",
    "audit_verifier": "experiments.audit",
    "compare": "experiments.compare",
    "evaluate": "experiments.runs.robot.evaluation",
    "fit_verifier": "trainers.fit",
    "group_reward": "rewards.groups.reward",
    "group_reward_async": "rewards.groups.reward",
    "record_demonstrations": "wrappers.demonstrations",
    "verifier_reward": "trainers.grpo.reward",
}
__all__ = list(_HOMES)

gymnasium.register("verifier_rl/Libero-v0", "verifier_rl.wrappers.envs.libero:LiberoEnv", max_episode_steps=400)
gymnasium.register("verifier_rl/Fetch-v0", "verifier_rl.wrappers.envs.fetch:FetchEnv", max_episode_steps=60)
gymnasium.register(
    "verifier_rl/MetaWorld-v0", "verifier_rl.wrappers.envs.metaworld:MetaWorldEnv", max_episode_steps=500
)
wrapt.register_post_import_hook("verifier_rl.trainers.sb3_hooks:install", "stable_baselines3")
wrapt.register_post_import_hook("verifier_rl.trainers.grpo.advantages:install", "trl.trainer.grpo_trainer")
# Its stock envs fail on the MuJoCo that this package needs.
wrapt.register_post_import_hook(
    "verifier_rl.wrappers.envs.mujoco_bridge:bridge_gymnasium_robotics", "gymnasium_robotics.utils.mujoco_utils"
)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"verifier_rl.{_HOMES[name]}"), name)
