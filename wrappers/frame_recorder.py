"""Keep enough of a running episode to show evenly spaced frames of it when it ends."""

from contextlib import AbstractContextManager
from typing import Any, Protocol, runtime_checkable

import gymnasium as gym
import numpy as np
import PIL.Image

from verifier_rl.configs.verifier import VerifierConfig
from verifier_rl.rewards.progress.shaping import evenly_spaced
from verifier_rl.rewards.scoring.evidence import Frame

_SPARE = 6


@runtime_checkable
class Rewindable(Protocol):
    """An env that can render an earlier state of the running episode."""

    def snapshot(self) -> Any:
        """All that a picture of this moment needs."""

    def showing(self, snapshot: Any, /) -> AbstractContextManager[object]:
        """Within this block, `render` draws the snapshot."""


class FrameRecorder:
    """Chooses `count` frames of each episode, shrunk to `image_size` pixels on their longer side.

    A `Rewindable` env is rendered only at the end, at exactly the steps wanted. Any other is rendered as it goes. Once
    it has six times the frames wanted, every other one is dropped and half as many are rendered, so memory is bounded
    and a long episode's frames are the nearest to even that were kept.
    """

    def __init__(self, env: gym.Env[Any, Any], count: int, image_size: int = VerifierConfig.image_size) -> None:
        self._env, self._count, self._image_size = env, count, image_size
        self._rewindable = env.unwrapped if isinstance(env.unwrapped, Rewindable) else None
        self._kept: dict[int, Any] = {}
        """A snapshot or a frame for each step."""
        self._stride = 1

    def record(self, step: int, *, last: bool = False) -> None:
        """Note the env's state after `step` steps. Step 0 begins a new episode."""
        if step == 0:
            self._kept, self._stride = {}, 1
        if self._rewindable is not None:
            self._kept[step] = self._rewindable.snapshot()
        elif step not in self._kept and (last or step % self._stride == 0):
            self._kept[step] = self._render()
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
                    kept[step] = self._render()
        return steps, np.array([kept[step] for step in steps])

    def _render(self) -> Frame:
        frame = np.asarray(self._env.render())
        if frame.dtype != np.uint8 or frame.ndim not in (2, 3):
            raise ValueError(f"render() must return a uint8 image, not {frame.dtype} of shape {frame.shape}")
        if frame.shape[0] <= self._image_size and frame.shape[1] <= self._image_size:
            return frame.copy()  # An env may draw every frame into one buffer.
        image = PIL.Image.fromarray(frame.squeeze(2) if frame.shape[2:] == (1,) else frame)
        image.thumbnail((self._image_size, self._image_size))
        return np.array(image)
