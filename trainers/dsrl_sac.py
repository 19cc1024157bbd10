"""SAC as DSRL runs it."""

import io
from pathlib import Path
from typing import Any, Self

import numpy as np
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.type_aliases import GymEnv

from verifier_rl.trainers.sac import EnsembleSAC
from verifier_rl.wrappers.envs.base import Array, Observation


class DsrlSAC(EnsembleSAC):
    """An `EnsembleSAC` that warms up on the Gaussian noise that the base policy was trained with.

    Example:
        ```python
        DsrlSAC.build(env, SacConfig(), gamma=0.95, replay_buffer_class=RelabelingReplayBuffer).learn(100_000)
        ```
    """

    @classmethod
    def load(cls, path: str | Path | io.BufferedIOBase, env: GymEnv | None = None, *args: Any, **kwargs: Any) -> Self:
        """As SAC's. The model keeps the `bound` that it was trained with, whatever `DSRL` was given."""
        if env is not None:
            latents = (load_from_zip_file(path, device="cpu")[0] or {})["action_space"]
            if latents.shape == env.action_space.shape:
                env.action_space = latents
        return super().load(path, env, *args, **kwargs)

    def steer(self, observations: Observation | Array, count: int) -> Array:
        """Latents for `count` envs, drawn as in training. DSRL is evaluated on these too, not on the actor's mean."""
        if self.num_timesteps >= self.learning_starts:
            return self.predict(observations)[0]
        # Unclipped, so that the warm-up is the base policy itself.
        return np.random.standard_normal((count, *self.action_space.shape)).astype(np.float32)  # type: ignore[misc]

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[Array, Array]:
        assert self._last_obs is not None
        latents = self.steer(self._last_obs, n_envs)
        return latents, self.policy.scale_action(latents)
