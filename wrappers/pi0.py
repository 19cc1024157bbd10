"""π0 as a base policy for DSRL on LIBERO, from LeRobot or behind openpi's interface."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from verifier_rl.configs.checks import check_int
from verifier_rl.rewards.errors import needs_extra
from verifier_rl.wrappers.envs.base import Array, Observation

CAMERAS = ("agentview", "robot0_eye_in_hand")
_OPENPI_PIXELS = 224

# LeRobot reads its settings with draccus 0.11, which imports this name for an annotation. Python 3.15 has dropped it.
vars(dataclasses).setdefault("_MISSING_TYPE", type(dataclasses.MISSING))


def _as_trained(images: Array) -> Array:
    """π0's LIBERO data is the raw frame turned by 180°, which is the upright frame mirrored."""
    return np.ascontiguousarray(images[:, :, ::-1])


class LeRobotPi0:
    """A `PI0Policy` between its checkpoint's pre- and post-processor, which normalise the state and the actions."""

    cameras: Sequence[str] = CAMERAS

    def __init__(self, policy: Any, preprocessor: Any, postprocessor: Any, steps: int = 20) -> None:
        config = policy.config
        check_int("steps", steps, 1, config.chunk_size)
        self.horizon, self.steps, self.noise_size = config.chunk_size, steps, config.max_action_dim
        self._policy, self._before, self._after = policy.eval(), preprocessor, postprocessor
        self._images = _image_keys(config, preprocessor)
        for pipeline, key in [(preprocessor, "observation.state"), (postprocessor, "action")]:
            # LeRobot skips normalising a key that it has no statistics for, without a word.
            if not any(key in (getattr(step, "stats", None) or ()) for step in pipeline.steps):
                raise ValueError(
                    f"The checkpoint has no normalisation statistics for {key}: it is not ready for LIBERO"
                )

    @classmethod
    def load(cls, checkpoint: str, steps: int = 20, device: str | None = None) -> LeRobotPi0:
        """From a Hub id or a folder. LeRobot itself returns a random policy when the weights fail to load."""
        with needs_extra("pi0"):
            import torch
            from lerobot.policies.factory import make_pre_post_processors
            from lerobot.policies.pi0.modeling_pi0 import PI0Policy

        loaded = []

        class Checked(PI0Policy):  # type: ignore[misc]
            def load_state_dict(self, *arguments: Any, **options: Any) -> Any:
                loaded.append(result := super().load_state_dict(*arguments, **options))
                return result

        config = _read_config(checkpoint)
        config.device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        policy = Checked.from_pretrained(checkpoint, config=config, strict=True)
        if not loaded:
            raise ValueError(
                f"The weights of {checkpoint} are missing or incomplete (see above), so π0 would be random"
            )
        overrides = {"device_processor": {"device": config.device}}
        before, after = make_pre_post_processors(config, checkpoint, preprocessor_overrides=overrides)
        return cls(policy, before, after, steps)

    def act(self, observations: Observation, noise: Array, tasks: Sequence[str]) -> Array:
        """A chunk of LIBERO's actions for each observation, from its noise."""
        import torch

        batch = {"observation.state": torch.as_tensor(observations["state"]), "task": list(tasks)}
        for key, camera in zip(self._images, CAMERAS, strict=True):
            batch[key] = torch.from_numpy(_as_trained(observations[camera])).permute(0, 3, 1, 2) / 255
        with torch.no_grad():
            start = torch.as_tensor(noise, device=self._policy.config.device)
            chunks = self._policy.predict_action_chunk(self._before(batch), noise=start)
            return np.asarray(self._after(chunks).float())


def _read_config(checkpoint: str) -> Any:
    """LeRobot's own loader builds an argparse parser, with union types that Python 3.14 refuses."""
    import draccus
    from lerobot.policies.pi0.configuration_pi0 import PI0Config
    from transformers.utils import cached_file

    stored = json.loads(Path(cached_file(checkpoint, "config.json")).read_text(encoding="utf-8"))
    if (kind := stored.pop("type", None)) != "pi0":
        raise ValueError(f"{checkpoint} holds a policy of type {kind!r}, not pi0")
    return draccus.decode(PI0Config, stored | {"trust_remote_code": False, "pretrained_path": checkpoint})


def _image_keys(config: Any, preprocessor: Any) -> list[str]:
    """The names under which the pre-processor takes the scene's camera and the wrist's."""
    given_as = {new: old for step in preprocessor.steps for old, new in getattr(step, "rename_map", {}).items()}
    keys = [key for key in config.image_features if "empty_camera" not in key]
    if len(keys) < len(CAMERAS):
        raise ValueError(f"LIBERO has a scene and a wrist camera, and this checkpoint takes only {keys}")
    return [given_as.get(key, key) for key in sorted(keys, key=lambda key: "wrist" in key)[: len(CAMERAS)]]


class OpenPi0:
    """A LIBERO policy with openpi's `infer(observation, noise=...)`, which normalises, and takes one env at a time."""

    cameras: Sequence[str] = CAMERAS

    def __init__(self, policy: Any, steps: int = 20) -> None:
        if not hasattr(policy, "_model"):
            raise ValueError("OpenPi0 needs an in-process openpi Policy: the websocket server drops the noise")
        shape = getattr(policy._model, "config", policy._model)  # The PyTorch model has a config, the JAX one fields.
        self.horizon, self.noise_size = shape.action_horizon, shape.action_dim
        check_int("steps", steps, 1, self.horizon)
        self._policy, self.steps = policy, steps

    def act(self, observations: Observation, noise: Array, tasks: Sequence[str]) -> Array:
        """A chunk of LIBERO's actions for each observation, from its noise."""
        scenes, wrists = (
            [
                np.asarray(PIL.Image.fromarray(x).resize((_OPENPI_PIXELS,) * 2, PIL.Image.Resampling.BILINEAR))
                for x in _as_trained(observations[camera])
            ]
            for camera in CAMERAS
        )
        inputs = [
            {"observation/image": scene, "observation/wrist_image": wrist, "observation/state": state, "prompt": task}
            for scene, wrist, state, task in zip(scenes, wrists, observations["state"], tasks, strict=True)
        ]
        return np.stack(
            [self._policy.infer(one, noise=start)["actions"] for one, start in zip(inputs, noise, strict=True)]
        )
