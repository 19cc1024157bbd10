"""What an env's `info` says: its own success flag, and the episodes that `ProgressReward` hands to the trainer."""

import math
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from verifier_rl.rewards.errors import unwrap
from verifier_rl.rewards.progress.relabel import Relabelled, relabel
from verifier_rl.rewards.protocols import ProgressVerifier
from verifier_rl.rewards.rollouts import Rollout
from verifier_rl.wrappers.reward_spec import RewardSpec

KEY = "verifier_rl"


@dataclass(frozen=True, eq=False)
class Episode:
    """A finished rollout that has not been scored yet."""

    rollout: Rollout
    spec: RewardSpec

    def relabel(self, verifier: ProgressVerifier | None = None) -> Relabelled:
        """Score it with the wrapper's verifier, or with this one. Raises `VerifierError` if that fails."""
        verifier = self.spec.verifier if verifier is None else verifier
        return unwrap(relabel([self.rollout], verifier, self.spec.shaping)[0])


_UNREAD: weakref.WeakValueDictionary[str, Episode] = weakref.WeakValueDictionary()


class StepInfo:
    """The value of `info["verifier_rl"]`, after every step and every reset.

    Attributes:
        step: The steps of this episode before this one, or -1 after a reset.
        name: The name of the running episode's rollout. After a reset, that of the episode before.
        interrupted: At the first step after a reset that cut an episode short, that episode.
    """

    __slots__ = ("_episode", "interrupted", "name", "step")

    def __init__(
        self, step: int, name: str, episode: Episode | None = None, interrupted: Episode | None = None
    ) -> None:
        self.step, self.name, self._episode, self.interrupted = step, name, episode, interrupted
        if episode is not None:
            _UNREAD[name] = episode

    @property
    def episode(self) -> Episode | None:
        """The finished episode, at its last step.

        A vector env that resets within the step shows the reset's info in place of that step's. So a reset offers the
        episode too, unless it has been read already: a loop meets each episode once, in every autoreset mode.
        """
        if self._episode is not None:
            _UNREAD.pop(self.name, None)
        elif self.step < 0:
            self._episode = _UNREAD.pop(self.name, None)
        return self._episode

    def __eq__(self, other: object) -> bool:
        """By step alone, since Gymnasium's checker compares the infos of two seeded episodes."""
        return isinstance(other, StepInfo) and self.step == other.step

    def __hash__(self) -> int:
        return self.step

    def __reduce__(self) -> tuple[object, ...]:
        return StepInfo, (self.step, self.name, self._episode, self.interrupted)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self  # DummyVecEnv copies every info, and frames are large.

    def __repr__(self) -> str:
        return f"StepInfo(step={self.step}, name={self.name!r})"


def success_flag(info: Mapping[str, Any]) -> bool | None:
    """`info["is_success"]` or `info["success"]`, or None with neither. Anything but true, false, 1 or 0 is an error."""
    key = "is_success" if "is_success" in info else "success"
    return as_flag(info.get(key), f'info["{key}"]')


def as_flag(flag: Any, name: str) -> bool | None:
    """True, false, 1 or 0, of any numeric type, as a bool. None stays None."""
    if flag is None or isinstance(flag, bool):
        return flag
    holds_one_number = hasattr(flag, "item") and math.prod(getattr(flag, "shape", ())) == 1
    value = flag.item() if holds_one_number else flag
    if not isinstance(value, int | float) or value not in (0, 1):
        raise ValueError(f"{name} must be True, False, 1 or 0, not {flag!r}")
    return bool(value)
