"""Fetch pick-and-place, as an episodic task with an instruction and close cameras."""

import contextlib
import io
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from verifier_rl.configs.checks import check_action, check_choice
from verifier_rl.rewards.errors import needs_extra
from verifier_rl.rewards.scoring.evidence import Frame
from verifier_rl.wrappers.envs.base import Array, CameraEnv, Observation, Snapshot, choose_renderer

if TYPE_CHECKING:
    from mujoco import MjvCamera

_SITES = {"hand": "robot0:grip", "block": "object0", "goal": "target0"}
# What each camera looks at, from how far, and its azimuth and elevation.
_CAMERAS = {
    "block_front": ("block", 0.45, 180, -10),
    "block_side": ("block", 0.45, 90, -10),
    "goal_front": ("goal", 0.6, 180, -20),
    "goal_side": ("goal", 0.6, 90, -20),
    "table": ("table", 1.0, 180, -35),
}


class FetchEnv(CameraEnv):
    """Gymnasium-Robotics' `FetchPickAndPlace`. The reward is 1 on success, which ends the episode, and otherwise 0.

    `state` is the hand's position, the block's and the goal's offsets from it, and the two finger joints.
    The default picture, `mosaic`, has four views: two aimed at the block and two at the goal. One view
    cannot show depth, which the task depends on. `table` is a single camera that stands still.
    """

    instruction = "pick up the black block and bring it to the red ball"

    def __init__(self, render_mode: str | None = "rgb_array", image_size: int = 256, camera: str = "mosaic") -> None:
        choose_renderer()
        with needs_extra("fetch"), contextlib.redirect_stderr(io.StringIO()):  # It prints news of other envs.
            from gymnasium_robotics.envs.fetch.pick_and_place import MujocoFetchPickAndPlaceEnv

        self.inner: Any = MujocoFetchPickAndPlaceEnv()
        super().__init__(self.inner.model, self.inner.data, render_mode, image_size)
        self.main_camera = camera
        self.model.vis.quality.offsamples = 0  # Antialiasing would triple the cost of rendering on a CPU.
        self.action_space = spaces.Box(-1, 1, (4,), np.float32)
        self.observation_space = spaces.Dict({"state": spaces.Box(-np.inf, np.inf, (11,))})

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Draw the block's and the goal's places."""
        super().reset(seed=seed)
        while True:  # One start in 25 has the block on its goal already.
            self.inner.reset(seed=int(self.np_random.integers(2**32)))
            if not self._solved():
                break
        self.inner._render_callback()  # Moves the red ball to the goal.
        return self._observe(), {}

    def step(self, action: Array) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        """The inner env's step, without the velocities that take a third of its time."""
        action = np.asarray(action)
        action = action if action.dtype.kind == "f" else action.astype(np.float32)
        check_action("Fetch", action, 4)
        self.inner._set_action(action.clip(-1, 1))
        self.inner._mujoco_step(action)
        success = self._solved()
        return self._observe(), float(success), success, False, {"is_success": success}

    def _solved(self) -> bool:
        return bool(self.inner._is_success(self.data.site(_SITES["block"]).xpos, self.inner.goal))

    def _observe(self) -> Observation:
        hand, block = (self.data.site(_SITES[name]).xpos for name in ("hand", "block"))
        fingers = (self.data.joint(f"robot0:{side}_gripper_finger_joint").qpos for side in "rl")
        return {"state": np.concatenate([hand, block - hand, self.inner.goal - hand, *fingers], dtype=np.float32)}

    def snapshot(self) -> Snapshot:
        """With the places that the cameras aim at."""
        places = {name: self.data.site(site).xpos.copy() for name, site in _SITES.items()}
        return super().snapshot() | places | {"table": np.array([1.34, 0.75, 0.55])}

    def camera(self, name: str, size: int) -> Frame:
        """One of the five views, or `mosaic`."""
        check_choice("camera", name, ("mosaic", *_CAMERAS))
        if name != "mosaic":
            return super().camera(name, size)
        views = [self.camera(view, (size + 1) // 2) for view in list(_CAMERAS)[:4]]
        return np.vstack([np.hstack(views[:2]), np.hstack(views[2:])])[:size, :size]

    def _viewpoint(self, name: str, state: Snapshot) -> MjvCamera:
        import mujoco

        camera = mujoco.MjvCamera()
        target, camera.distance, camera.azimuth, camera.elevation = _CAMERAS[name]
        camera.lookat[:] = state[target]
        return camera
