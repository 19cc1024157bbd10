"""Keep enough of a running episode to show evenly spaced frames of it when it ends."""

from typing import Any

import gymnasium as gym
import numpy as np

from verifier_rl.rewards.progress.shaping import evenly_spaced
from verifier_rl.rewards.scoring.evidence import Frame

_SPARE = 6


class FrameRecorder:
    """An env with `snapshot` and `showing` is rendered only at the end, at exactly the steps wanted.

    Any other env is rendered as it goes. Once it has `_SPARE` times the frames wanted, every other one is dropped and
    half as many are rendered, so memory is bounded and a long episode's frames are the nearest to even that were kept.
    """

    def __init__(self, env: gym.Env[Any, Any], count: int) -> None:
        self._env, self._count = env, count
        self._base: Any = env.unwrapped
        self._deferred = hasattr(self._base, "snapshot") and hasattr(self._base, "showing")
        self._shots: dict[int, Any] = {}
        self._stride = 1

    def record(self, step: int, *, last: bool = False) -> None:
        if self._deferred:
            self._shots[step] = self._base.snapshot()
        elif step not in self._shots and (last or step % self._stride == 0):
            self._shots[step] = self._render()
            if len(self._shots) > _SPARE * self._count and not last:
                self._stride *= 2
                self._shots = {index: shot for index, shot in self._shots.items() if index % self._stride == 0}

    def frames(self) -> tuple[list[int], Frame]:
        """The chosen steps and their frames. Call it before the env resets."""
        kept = np.array(list(self._shots))
        steps = sorted({int(kept[np.abs(kept - step).argmin()]) for step in evenly_spaced(kept[-1] + 1, self._count)})
        return steps, np.stack([self._frame(self._shots[step]) for step in steps])

    def _frame(self, shot: Any) -> Any:
        if not self._deferred:
            return shot
        with self._base.showing(shot):
            return self._render()

    def _render(self) -> Frame:
        frame = np.array(self._env.render())  # A copy, since an env may draw into one buffer.
        if frame.dtype != np.uint8 or frame.ndim not in (2, 3):
            raise ValueError(f"render() must return a uint8 image, not {frame.dtype} of shape {frame.shape}")
        return frame
