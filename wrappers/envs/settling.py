"""Bring a scene's loose objects to rest without throwing them.

LIBERO's stored states start with objects inside the table or high above it. Since MuJoCo 3.4, the first are shot into
the air and the second bounce off whatever they land on. Under a speed limit, both sink into place.
"""

from typing import TYPE_CHECKING

import numpy as np

from verifier_rl.rewards.scoring.evidence import Floats

if TYPE_CHECKING:
    from mujoco import MjData, MjModel

_SPEED_LIMITS = np.array([0.3, 3.0])
"""In m/s and rad/s."""
_STILL = np.array([5e-5] * 3 + [1e-3] * 4)
"""The largest change of a position, in metres, and of a quaternion that counts as none."""


class LooseBodies:
    """The bodies of a MuJoCo model that have a free joint."""

    def __init__(self, model: MjModel, data: MjData) -> None:
        import mujoco

        free = model.jnt_type == int(mujoco.mjtJoint.mjJNT_FREE)
        self._data = data
        self._pose_indices = model.jnt_qposadr[free, None] + np.arange(7)
        self._dofs = model.jnt_dofadr[free, None, None] + np.arange(6).reshape(2, 3)  # [body, linear or angular, axis]

    def limit_speeds(self) -> None:
        """Slow down each body that moves or turns faster than the limit."""
        velocities = self._data.qvel[self._dofs]
        excess = np.maximum(np.linalg.norm(velocities, axis=-1) / _SPEED_LIMITS, 1)
        self._data.qvel[self._dofs] = velocities / excess[..., None]

    def poses(self) -> Floats:
        """Each body's position and quaternion."""
        return np.array(self._data.qpos[self._pose_indices])

    def still_since(self, poses: Floats) -> bool:
        """Whether no body has left these poses. Speeds cannot tell, since a body that is wedged in another trembles."""
        return bool((np.abs(self.poses() - poses) < _STILL).all())
