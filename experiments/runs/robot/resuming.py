"""What a run needs besides its weights and its buffer, to go on exactly as if it had never stopped."""

import random
import warnings
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import torch
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from verifier_rl.experiments.runs.robot.replay import Position
from verifier_rl.trainers.buffer import RelabelingReplayBuffer
from verifier_rl.trainers.sb3_hooks import make_up_for_update


class Moment(TypedDict):
    """A run between two steps."""

    positions: list[Position | None]
    """None for an env that has not begun."""
    exact: bool
    """Whether the rest is to be restored."""
    generators: dict[str, Any]
    open_episodes: dict[int, str]
    owes_update: bool


def moment_of(model: OffPolicyAlgorithm, exact: bool) -> Moment:
    """Note where the envs and the random generators are."""
    assert model.env is not None
    buffer = model.replay_buffer
    generators = {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if model.device.type == "cuda" else [],
        "actions": model.action_space.np_random.bit_generator.state,
    }
    return Moment(
        positions=model.env.get_attr("position"),
        exact=exact,
        generators=generators,
        open_episodes=buffer.open_names if isinstance(buffer, RelabelingReplayBuffer) else {},
        owes_update=vars(model).get("_owes_update", False),
    )


def return_to(moment: Moment, model: OffPolicyAlgorithm, rollouts: Path) -> None:
    """Put a restored model's envs and generators back. Rollouts that were recorded after the moment are deleted."""
    env = model.env
    assert env is not None
    for index, position in enumerate(moment["positions"]):
        for file in rollouts.glob(f"env{index}-*.npz"):
            if int(file.stem.partition("-")[2]) > (position["finished"] if position else 0):
                file.unlink()
        if position is not None:
            env.env_method("return_to", position, replay=moment["exact"], indices=index)
    if not moment["exact"]:
        return
    buffer, generators = model.replay_buffer, moment["generators"]
    if all(moment["positions"]):
        model._last_obs, model._last_episode_starts = env.reset(), np.zeros(env.num_envs, bool)  # type: ignore[assignment]
        returned = env.get_attr("returned")
        if isinstance(buffer, RelabelingReplayBuffer):
            buffer.open_names = {index: name for index, name in moment["open_episodes"].items() if returned[index]}
        if not all(returned):
            warnings.warn(
                "The env did not repeat its episode, so this run will differ from an unbroken one", stacklevel=1
            )
    random.setstate(generators["python"])
    np.random.set_state(generators["numpy"])
    torch.set_rng_state(generators["torch"])
    torch.cuda.set_rng_state_all(generators["cuda"][: torch.cuda.device_count()])
    model.action_space.np_random.bit_generator.state = generators["actions"]
    if moment["owes_update"]:
        make_up_for_update(model)
