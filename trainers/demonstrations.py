"""Put recorded demonstrations into a trainer's replay buffer."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from verifier_rl.rewards.data.read_rollouts import rollout_files
from verifier_rl.rewards.errors import needs_extra
from verifier_rl.trainers.buffer import RelabelingReplayBuffer
from verifier_rl.wrappers.demonstrations import Array, Demonstration
from verifier_rl.wrappers.step_info import KEY, Episode, StepInfo

with needs_extra("sac"):
    from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm


def add_demonstrations(model: OffPolicyAlgorithm, folder: str | os.PathLike[str]) -> int:
    """Store what `record_demonstrations` saved, with the rewards that the model's `ProgressReward` would give.

    Args:
        model: An off-policy trainer with a `RelabelingReplayBuffer`, before it learns.
        folder: The demonstrations, recorded on the env that `ProgressReward` wraps.

    Returns:
        How many steps they hold.

    Example:
        ```python
        model = SAC("MlpPolicy", ProgressReward(env, verifier), replay_buffer_class=RelabelingReplayBuffer)
        add_demonstrations(model, "demonstrations")
        ```
    """
    buffer, env = model.replay_buffer, model.env
    if not isinstance(buffer, RelabelingReplayBuffer) or env is None:
        raise ValueError("Demonstrations are relabelled by RelabelingReplayBuffer. Pass it as replay_buffer_class.")
    if not (files := [file for file in rollout_files(Path(folder)) if file.suffix.lower() == ".npz"]):
        raise ValueError(f"{folder} holds no .npz files. Videos have no actions to store.")
    buffer.attach(env, model.gamma, model.n_steps)
    spec = env.get_attr("reward_spec", 0)[0]
    for file in files:  # All are checked before any is stored.
        _check_spaces(Demonstration.load(file, 2), model)
    steps = 0
    for file in files:
        demonstration = Demonstration.load(file, spec.shaping.frames)
        rollout, actions = demonstration.rollout, demonstration.actions
        if isinstance(model.action_space, spaces.Box):
            actions = model.policy.scale_action(actions.reshape(-1, *model.action_space.shape)).clip(-1, 1)
        for step, reward in enumerate(rollout.env_rewards):
            over = step == len(actions) - 1
            info = StepInfo(step, rollout.name, Episode(rollout, spec) if over else None)
            seen = (_at(demonstration.observations, at) for at in (step, step + 1))
            infos = [{KEY: info, "TimeLimit.truncated": over and not rollout.terminated}]
            buffer.add(next(seen), next(seen), actions[step : step + 1], np.array([reward]), np.array([over]), infos)
        steps += len(actions)
    buffer.flush()
    return steps


def _at(observations: Array | dict[str, Array], step: int) -> Any:
    if isinstance(observations, dict):
        return {key: rows[step : step + 1] for key, rows in observations.items()}
    return observations[step : step + 1]


def _check_spaces(demonstration: Demonstration, model: OffPolicyAlgorithm) -> None:
    seen, space = demonstration.observations, model.observation_space
    found = {key: rows.shape[1:] for key, rows in seen.items()} if isinstance(seen, dict) else seen.shape[1:]
    wanted = {key: each.shape for key, each in space.items()} if isinstance(space, spaces.Dict) else space.shape
    name = demonstration.rollout.name
    if found != wanted:
        raise ValueError(f"{name} has observations of shape {found}, and the trainer's have {wanted}")
    if demonstration.actions[0].size != np.prod(model.action_space.shape or 1):
        raise ValueError(f"{name} has actions of shape {demonstration.actions.shape[1:]}, not of {model.action_space}")
