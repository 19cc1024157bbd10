"""What a user says of an env that does not say it itself: its instruction, and what a success is."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, SupportsFloat

import gymnasium as gym

from verifier_rl.wrappers.live_args import RecordLiveArgs
from verifier_rl.wrappers.step_info import as_flag, success_flag

type Success = str | Callable[[Any, Mapping[str, Any]], object]
"""A key of `info`, or a function of a step's observation and info, that is true at the goal."""

NO_INSTRUCTION = 'The env has no `instruction`. Say what it is for with task="..."'


def read_success(success: Success | None, observation: object, info: Mapping[str, Any], over: bool) -> bool | None:
    """One step's success flag, or None if it has none. A key that the user named must be there at the end."""
    if success is None:
        return success_flag(info)
    if callable(success):
        return as_flag(success(observation, info), "What the success function returns")
    if over and success not in info:
        raise ValueError(
            f"success={success!r} is not in the last step's info, which has {', '.join(info) or 'nothing'}"
        )
    return as_flag(info.get(success), f'info["{success}"]')


def warn_of_unknown_outcome() -> None:
    """Says, at the end of the first episode and so before any update, what is lost without a success flag."""
    warnings.warn(
        "The env does not say whether an episode succeeded. So no ending is charged as a failure, which may reward "
        "giving up, and a fitted verifier cannot learn from the run. Pass success=, an info key or a function.",
        stacklevel=1,
    )


class WithTask[Obs, Act](gym.Wrapper[Obs, Act, Obs, Act], RecordLiveArgs):
    """Gives an env an `instruction` and `info["is_success"]`. Either may be None, to keep the env's own."""

    def __init__(self, env: gym.Env[Obs, Act], task: str | None, success: Success | None) -> None:
        RecordLiveArgs.__init__(self, task=task, success=success)
        gym.Wrapper.__init__(self, env)
        self._success = success
        if task is not None:
            self.instruction = task

    def step(self, action: Act) -> tuple[Obs, SupportsFloat, bool, bool, dict[str, Any]]:
        """The env's step, with the flag in its info."""
        observation, reward, terminated, truncated, info = self.env.step(action)
        if self._success is not None:
            info = info | {"is_success": bool(read_success(self._success, observation, info, terminated or truncated))}
        return observation, reward, terminated, truncated, info
