"""Meta-World's tasks, as episodic tasks with an instruction and a camera that stands still."""

from functools import partial
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.utils import RecordConstructorArgs

from verifier_rl.configs.checks import check_action, check_choice
from verifier_rl.rewards.errors import needs_extra
from verifier_rl.wrappers.envs.base import Array, CameraEnv, Snapshot, choose_renderer
from verifier_rl.wrappers.envs.metaworld_tasks import INSTRUCTIONS

if TYPE_CHECKING:
    from mujoco import MjData, MjvCamera

_BEST_REWARD = 10
# What the camera looks at, and its distance, azimuth and elevation.
_POSE = np.array([0, 0.65, 0.1, 1.45, 145, -55])
_POSE_RANGE = np.array([0.03, 0.03, 0.03, 0.05, 5, 5])
_GAIN_RANGE = (0.6, 1.4)
_NEAR = 0.04


class MetaWorldEnv(CameraEnv[Array]):
    """One of Meta-World's 50 tasks, with a new layout in each episode.

    The observation is Meta-World's own 39 numbers, with the goal. The reward is 1 on success, which ends the episode,
    and otherwise 0. Meta-World's hand-written reward is in `info["dense_reward"]`, scaled to [0, 1].

    Args:
        task: Its name without a version, such as "drawer-open".
        render_mode: "rgb_array", or None for no pictures.
        image_size: The side of the square picture.
        vary: Draw the lighting, the colours and the camera's pose anew in each episode. Physics and layouts stay.

    Example:
        ```python
        env = gym.make("verifier_rl/MetaWorld-v0", task="window-open", image_size=128)
        ```
    """

    metadata = CameraEnv.metadata | {"render_fps": 80}
    main_camera = "table"

    def __init__(
        self,
        task: str = "drawer-open",
        render_mode: str | None = "rgb_array",
        image_size: int = 256,
        vary: bool = False,
    ) -> None:
        check_choice("Meta-World task", task, INSTRUCTIONS)
        choose_renderer()
        with needs_extra("metaworld"):
            from metaworld.env_dict import ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE

        self.task, self.instruction, self._vary = task, INSTRUCTIONS[task], vary
        self.inner: Any = ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE[f"{task}-v3-goal-observable"](seed=0)
        self.inner._freeze_rand_vec, self.inner.seeded_rand_vec = False, True
        self.inner.max_path_length = np.inf  # The time limit is Gymnasium's to set.
        self.inner.touching_object = partial(_is_pinched, self.inner.data)
        super().__init__(self.inner.model, self.inner.data, render_mode, image_size)
        model = self.model
        # On a CPU, antialiasing, shadows and reflections would each multiply the cost of a frame.
        model.vis.quality.offsamples, model.light_castshadow[:], model.mat_reflectance[:] = 0, False, 0
        self._colours = [model.light_diffuse, model.vis.headlight.diffuse, model.mat_rgba, model.geom_rgba]
        self._stock_colours = [colours.copy() for colours in self._colours]
        self._pose = _POSE
        self.action_space = spaces.Box(-1, 1, (4,), np.float32)
        self.observation_space = spaces.Box(-np.inf, np.inf, (39,))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        """Draw the objects' and the goal's places."""
        super().reset(seed=seed)
        layout, looks = self.np_random.integers(2**32, size=2).tolist()
        self.inner.seed(layout)
        observation, _ = self.inner.reset()
        if self._vary:
            self._draw_looks(np.random.default_rng(looks))
        return observation.astype(np.float32), {}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        """Move the gripper by up to a centimetre on each axis, and open or close it."""
        action = np.asarray(action, np.float32)
        check_action("Meta-World", action, 4)
        observation, reward, _, _, info = self.inner.step(action.clip(-1, 1))
        success = bool(info["success"])
        info = {"is_success": success, "dense_reward": float(reward) / _BEST_REWARD}
        return observation.astype(np.float32), float(success), success, False, info

    def _draw_looks(self, rng: np.random.Generator) -> None:
        self._pose = _POSE + rng.uniform(-1, 1, len(_POSE)) * _POSE_RANGE
        for colours, stock in zip(self._colours, self._stock_colours, strict=True):
            # MuJoCo gives a geom its material's colour only while its own is the default grey.
            changeable = (stock[..., :3] != 0.5).any(-1, keepdims=True) | (colours is not self.model.geom_rgba)
            gains = np.where(changeable, rng.uniform(*_GAIN_RANGE, stock[..., :3].shape), 1)
            colours[..., :3] = (stock[..., :3] * gains).clip(0, 1)

    def _viewpoint(self, name: str, state: Snapshot) -> MjvCamera:
        import mujoco

        check_choice("camera", name, [self.main_camera])
        camera = mujoco.MjvCamera()
        camera.lookat[:] = self._pose[:3]
        camera.distance, camera.azimuth, camera.elevation = self._pose[3:]
        return camera


def _is_pinched(data: MjData, geom: int) -> bool:
    """Whether both fingers press on the geom. Meta-World's own loop over the contacts takes up to half of a step."""
    pairs = data.contact.geom
    on_it = (pairs == geom).any(1)
    touches = (on_it & (pairs == data.geom(pad).id).any(1) for pad in ("leftpad_geom", "rightpad_geom"))
    return all(data.efc_force[data.contact.efc_address[each]].sum() > 0 for each in touches)


class WithOffsets(gym.ObservationWrapper[Array, Array, Array], RecordConstructorArgs):
    """Replaces the previous step's half of Meta-World's observation by offsets, from which SAC learns sooner.

    They are the object's from the hand, the goal's from the object, and the first again, magnified near contact.
    """

    def __init__(self, env: gym.Env[Array, Array]) -> None:
        RecordConstructorArgs.__init__(self)
        gym.ObservationWrapper.__init__(self, env)
        self.observation_space = spaces.Box(-np.inf, np.inf, (30,))

    def observation(self, observation: Array) -> Array:
        """The present state, the goal and the three offsets."""
        hand, thing, goal = observation[:3], observation[4:7], observation[36:]
        close = 0.15 * np.tanh((thing - hand) / _NEAR)
        return np.concatenate([observation[:18], goal, thing - hand, goal - thing, close])
