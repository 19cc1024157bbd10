"""Bring an env back to the middle of an episode, by playing that episode again."""

from copy import deepcopy
from typing import Any, SupportsFloat, TypedDict

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence


class Position(TypedDict):
    """Where an env is in a run, as plain data."""

    finished: int
    """The episodes before this one."""
    seed: int | None
    random_state: dict[str, Any]
    """Of the env's `np_random`, before this episode's reset."""
    actions: list[Any]
    observation: Any


class Replayable(gym.Wrapper[Any, Any, Any, Any]):
    """Keeps its `position`. After `return_to`, the next `reset` ends there.

    That takes an env whose episodes follow from its `np_random` and its actions, as Gymnasium asks.

    Attributes:
        returned: Whether the last `reset` came to the observation that it was sent back to.
    """

    def __init__(self, env: gym.Env[Any, Any], name: str) -> None:
        super().__init__(env)
        self.position: Position | None = None
        self.returned = False
        self._name, self._finished = name, 0
        self._goal: Position | None = None

    def return_to(self, position: Position, *, replay: bool) -> None:
        """Go on numbering episodes from there, and with `replay` go back there too."""
        self._finished, self._goal = position["finished"], position if replay else None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Begin an episode, or go back to the one that was running."""
        goal, self._goal, self.returned = self._goal, None, False
        if goal is None:
            return self._begin(seed)
        self.np_random.bit_generator.state = goal["random_state"]
        observation, info = self._begin(goal["seed"])
        for action in goal["actions"]:
            observation, _, terminated, truncated, info = self.step(action)
            if terminated or truncated:
                break
        else:
            self.returned = data_equivalence(observation, goal["observation"], exact=True)
        return (observation, info) if self.returned else self._begin(seed)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """The env's step."""
        assert self.position is not None
        result = self.env.step(action)
        self.position["actions"].append(np.copy(action))
        self.position["observation"] = result[0]
        self._finished += bool(result[2] or result[3])
        return result

    def _begin(self, seed: int | None) -> tuple[Any, dict[str, Any]]:
        if self.env.has_wrapper_attr("name_episodes"):
            self.env.get_wrapper_attr("name_episodes")(self._name, self._finished)
        random_state = deepcopy(dict(self.np_random.bit_generator.state))
        observation, info = self.env.reset(seed=seed)
        self.position = Position(
            finished=self._finished, seed=seed, random_state=random_state, actions=[], observation=observation
        )
        return observation, info
