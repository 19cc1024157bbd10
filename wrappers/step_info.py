"""What `ProgressReward` tells the trainer through `info`, in one process or across two."""

import sys
import warnings
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from types import FrameType
from typing import Any

import cloudpickle

from verifier_rl.configs.shaping import ShapingConfig
from verifier_rl.rewards.errors import unwrap
from verifier_rl.rewards.progress.relabel import Relabelled, relabel
from verifier_rl.rewards.protocols import ProgressVerifier
from verifier_rl.rewards.rollouts import Rollout

KEY = "verifier_rl"
_UNREAD_LIMIT = 20


class RewardSpec:
    """A verifier with its shaping. Sent back from worker processes, equal judges become one object."""

    def __init__(self, verifier: ProgressVerifier, shaping: ShapingConfig) -> None:
        self.verifier, self.shaping = verifier, shaping
        self.unread = 0
        """Episodes handed out in this process since anyone took one to be scored."""

    def count_unread(self) -> None:
        self.unread += 1
        if self.unread == _UNREAD_LIMIT:
            warnings.warn(
                f"Nothing has scored ProgressReward's last {_UNREAD_LIMIT} episodes, and step() returns only the env's "
                f'own reward. To train on progress, use RelabelingReplayBuffer or info["{KEY}"].episode.relabel().',
                stacklevel=2,
            )

    @cached_property
    def _pickled(self) -> bytes:
        data: bytes = cloudpickle.dumps((self.verifier, self.shaping))
        return data

    def __reduce__(self) -> tuple[Any, ...]:
        self.unread = 0  # The process that receives the episodes counts them.
        return _received_judge, (self._pickled,)


@lru_cache(maxsize=64)
def _received_judge(data: bytes) -> RewardSpec:
    return RewardSpec(*cloudpickle.loads(data))


@dataclass(frozen=True, eq=False)
class Episode:
    """A finished rollout that has not been scored yet."""

    rollout: Rollout
    judge: RewardSpec

    def relabel(self) -> Relabelled:
        """Run the verifier. Raises `VerifierError` if it fails."""
        self.judge.unread = 0
        return unwrap(relabel([self.rollout], self.judge.verifier, self.judge.shaping)[0])


@dataclass(frozen=True)
class StepInfo:
    """The value of `info["verifier_rl"]` at every step."""

    step: int
    """Steps of this episode before this one."""
    episode: Episode | None = field(default=None, compare=False)
    """Set at an episode's last step."""
    interrupted: Episode | None = field(default=None, compare=False)
    """Set at the first step after a reset that cut an episode short."""

    def __post_init__(self) -> None:
        _refuse_trainer_without_buffer()
        if self.episode:
            self.episode.judge.count_unread()

    def __reduce__(self) -> tuple[Any, ...]:
        return StepInfo, (self.step, self.episode, self.interrupted)  # The checks run again where the trainer is.

    def __deepcopy__(self, memo: dict[int, Any]) -> StepInfo:
        return self  # DummyVecEnv copies every info, and the verifier must not be copied with it.


def _refuse_trainer_without_buffer() -> None:
    """An env is given no handle on its trainer, so only the call stack can tell training from evaluation."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(("stable_baselines3.", "sb3_contrib.")):
            if frame.f_code.co_name == "on_step":  # A callback, such as an evaluation, is stepping this env.
                return
            if frame.f_code.co_name == "collect_rollouts":
                if not getattr(frame.f_locals.get("replay_buffer"), "relabels", False):
                    raise RuntimeError(
                        "This env is wrapped in ProgressReward, but the trainer would learn from the env's own reward "
                        "alone. Pass replay_buffer_class=RelabelingReplayBuffer to an off-policy trainer such as SAC."
                    )
                return
        frame = frame.f_back
