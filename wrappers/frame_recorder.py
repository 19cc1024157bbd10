"""Keep enough of a running episode to show evenly spaced frames of it when it ends."""

from contextlib import AbstractContextManager
from typing import Any, Protocol, runtime_checkable

import gymnasium as gym
import numpy as np

from verifier_rl.configs.verifier import VerifierConfig
from verifier_rl.rewards.progress.shaping import evenly_spaced
from verifier_rl.rewards.scoring.evidence import Frame
from verifier_rl.wrappers.views import Views, views_of

_SPARE = 6


@runtime_checkable
class Rewindable(Protocol):
    """An env that can render an earlier state of the running episode."""

    def snapshot(self) -> Any:
        """All that a picture of this moment needs."""

    def showing(self, snapshot: Any, /) -> AbstractContextManager[object]:
        """Within this block, `render` draws the snapshot."""


class FrameRecorder:
    """Chooses `count` frames of each episode, from the env's `render()` or from other `views`.

    A `Rewindable` env is rendered only at the end, at exactly the steps wanted. Any other is rendered as it goes. Once
    it has six times the frames wanted, every other one is dropped and half as many are rendered, so memory is bounded
    and a long episode's frames are the nearest to even that were kept.
    """

    def __init__(self, env: gym.Env[Any, Any], count: int, views: Views | None = None) -> None:
        self._env, self._count = env, count
        self._views = views or views_of(env, None, (), VerifierConfig.image_size)
        self._rewindable = env.unwrapped if isinstance(env.unwrapped, Rewindable) and not self._views.observed else None
        self._kept: dict[int, Any] = {}
        """A snapshot or a frame for each step."""
        self._stride = 1

    def record(self, step: int, observation: object = None, *, last: bool = False) -> None:
        """Note the env's state after `step` steps. Step 0 begins a new episode."""
        if step == 0:
            self._kept, self._stride = {}, 1
        if self._rewindable is not None:
            self._kept[step] = self._rewindable.snapshot()
        elif step not in self._kept and (last or step % self._stride == 0):
            self._kept[step] = self._views.of_env(self._env, observation)
            if len(self._kept) > _SPARE * self._count and not last:
                self._stride *= 2
                self._kept = {index: frame for index, frame in self._kept.items() if index % self._stride == 0}

    def frames(self) -> tuple[list[int], Frame]:
        """The chosen steps and their frames. Call it once, before the env resets."""
        kept, self._kept = self._kept, {}
        steps = evenly_spaced(max(kept) + 1, self._count)
        if self._stride > 1:
            steps = sorted({min(kept, key=lambda index: abs(index - step)) for step in steps})
        if self._rewindable is not None:
            for step in steps:
                with self._rewindable.showing(kept[step]):
                    kept[step] = self._views.of_env(self._env, None)
        return steps, np.array([kept[step] for step in steps])
