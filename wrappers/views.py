"""Take a frame of an env: its `render()`, or some cameras' views side by side."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import PIL.Image

from verifier_rl.rewards.data.file_names import short_name
from verifier_rl.rewards.scoring.evidence import Frame, side_by_side


class Views:
    """Where the frames of one env come from.

    Each camera is an image in the observation, or else one that the env's `camera(name, size)` draws, if it `draws`.
    With no `cameras` given, they are those that the verifier was `fitted` on.

    Attributes:
        cameras: None at all where the frames are the env's `render()`.
    """

    def __init__(
        self, space: gym.Space[Any], cameras: Sequence[str] | None, fitted: Sequence[str], size: int, draws: bool
    ) -> None:
        keys = {short_name(key): key for key in getattr(space, "spaces", ()) if isinstance(key, str)}
        wanted = [cameras] if isinstance(cameras, str) else list(fitted if cameras is None else cameras)
        missing = [] if draws else [name for name in wanted if short_name(name) not in keys]
        if missing and (cameras is not None or len(wanted) > 1):
            raise ValueError(f"The env has no camera {missing[0]!r}: add its image to the observation, under that key")
        if missing:
            warnings.warn(f"The verifier was fitted on {missing[0]!r}, and is shown the env's render()", stacklevel=1)
        self.cameras, self._size = () if missing else tuple(wanted), size
        self._keys = {name: keys[short_name(name)] for name in self.cameras if short_name(name) in keys}

    @property
    def observed(self) -> bool:
        """Whether any view is part of the observation, and so cannot be drawn later."""
        return bool(self._keys)

    def of_env(self, env: gym.Env[Any, Any], observation: Any) -> Frame:
        """The frame of an env that has just given this observation."""
        if not self.cameras:
            return self.shrunk(env.render())
        views = [
            observation[self._keys[name]] if name in self._keys else env.get_wrapper_attr("camera")(name, self._size)
            for name in self.cameras
        ]
        return side_by_side([self.shrunk(view) for view in views])

    def of_observation(self, observation: Mapping[str, Any]) -> Frame:
        """The frame, where all the views are `observed`."""
        return side_by_side([self.shrunk(observation[key]) for key in self._keys.values()])

    def shrunk(self, picture: object) -> Frame:
        """A copy of one view, with at most `size` pixels on its longer side."""
        frame = np.asarray(picture)
        if frame.dtype != np.uint8 or frame.ndim not in (2, 3):
            raise ValueError(f"render() must return a uint8 image, not {frame.dtype} of shape {frame.shape}")
        if frame.shape[0] <= self._size and frame.shape[1] <= self._size:
            return frame.copy()  # An env may draw every frame into one buffer.
        image = PIL.Image.fromarray(frame.squeeze(2) if frame.shape[2:] == (1,) else frame)
        image.thumbnail((self._size, self._size))
        return np.array(image)


def views_of(env: gym.Env[Any, Any], cameras: Sequence[str] | None, fitted: Sequence[str], size: int) -> Views:
    """The views of one env, which must be able to render unless cameras are named."""
    draws = env.has_wrapper_attr("camera") and callable(env.get_wrapper_attr("camera"))
    views = Views(env.observation_space, cameras, fitted, size, draws)
    if not views.cameras and env.render_mode != "rgb_array":
        raise ValueError(f'A verifier needs an env made with render_mode="rgb_array", not {env.render_mode!r}')
    return views
