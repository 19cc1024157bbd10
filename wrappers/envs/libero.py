"""LIBERO as a Gymnasium env."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from verifier_rl.configs.checks import check_action, check_choice, check_int
from verifier_rl.wrappers.envs.base import Array, CameraEnv, Observation, Snapshot
from verifier_rl.wrappers.envs.libero_arm import Arm
from verifier_rl.wrappers.envs.libero_tasks import ASSETS_VARIABLE, find_task, locate_assets
from verifier_rl.wrappers.envs.settling import LooseBodies

if TYPE_CHECKING:
    from mujoco import MjvCamera

IDLE = np.array([0, 0, 0, 0, 0, 0, -1.0])
SETTLING_STEPS = 10
"""What LIBERO's own evaluation waits, and so where policies expect the hand and fingers to start."""
_MOST_SETTLING_STEPS = 100
_PLACEMENT_TRIES = 100


class LiberoEnv(CameraEnv):
    """One task. The reward is 1 on success, which ends the episode, and otherwise 0.

    `state` is the hand's position, its axis-angle and the two finger joints. `objects` is the position of each movable
    object, which only small policies use. For pixels, call `render` or `camera`, or wrap the env in `Cameras`.
    """

    main_camera = "agentview"
    hidden_groups = (0,)  # Collision shapes.

    def __init__(
        self,
        suite: str = "libero_90",
        task: int | str = 48,
        render_mode: str | None = "rgb_array",
        image_size: int = 256,
    ) -> None:
        self.task, assets = find_task(suite, task), locate_assets()
        self.instruction = self.task.instruction
        from libero.libero.envs.env_wrapper import ControlEnv

        try:
            with _global_seed(0):
                # Only the inner env is kept: the outer one's reset swallows every exception, Ctrl-C included.
                self.inner = ControlEnv(
                    str(self.task.bddl),
                    use_camera_obs=False,
                    has_offscreen_renderer=False,
                    hard_reset=False,
                    ignore_done=True,
                ).env
        except FileNotFoundError as error:
            raise FileNotFoundError(
                f"{assets} lacks an asset of this task ({error}). Check {ASSETS_VARIABLE}."
            ) from error
        super().__init__(self.inner.sim.model._model, self.inner.sim.data._data, render_mode, image_size)
        self._loose = LooseBodies(self.model, self.data)
        self.object_names: list[str] = list(self.inner.objects_dict)
        self.action_space = spaces.Box(-1, 1, (7,), np.float32)
        sizes = {"state": 8, "objects": 3 * len(self.object_names)}
        self.observation_space = spaces.Dict({key: spaces.Box(-np.inf, np.inf, (n,)) for key, n in sizes.items()})

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """`options={"init_state": i}` picks one of the task's initial states; otherwise it is drawn."""
        super().reset(seed=seed)
        count = len(self.task.init_states)
        index = (options or {}).get("init_state", int(self.np_random.integers(count)))
        check_int("init_state", index, 0, count - 1)
        with _global_seed(int(self.np_random.integers(2**32))):
            self._place_fixtures()
        robot = self.inner.robots[0]
        self._arm = Arm(robot, self.model, self.data)
        robot.gripper.current_action = np.zeros(robot.gripper.dof)  # A soft reset would keep the last command.
        self.inner.sim.set_state_from_flattened(self.task.init_states[index])
        self._settle()
        return self._observe(), {"init_state": index}

    def step(self, action: Array) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        """Move the hand and set the gripper, for 50 ms."""
        action = np.asarray(action, np.float64)
        check_action("LIBERO", action, 7)
        self._simulate(action)
        success = bool(self.inner._check_success())
        return self._observe(), float(success), success, False, {"is_success": success}

    def _place_fixtures(self) -> None:
        import mujoco
        from robosuite.utils.errors import RandomizationError

        # robosuite's reset first piles all objects on the origin. Their contacts would take a third of our time.
        flags = self.model.opt.disableflags
        self.model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_CONTACT)
        try:
            for _ in range(_PLACEMENT_TRIES):
                with suppress(RandomizationError):
                    self.inner.reset()
                    return
        finally:
            self.model.opt.disableflags = flags
        raise RuntimeError(f"LIBERO found no room for the objects of {self.task.name} in {_PLACEMENT_TRIES} tries")

    def _settle(self) -> None:
        """Idle under a speed limit until every object has lain still for two steps."""
        still_steps = 0
        for step in range(1, _MOST_SETTLING_STEPS + 1):
            poses = self._loose.poses()
            self._simulate(IDLE, settling=True)
            still_steps = still_steps + 1 if self._loose.still_since(poses) else 0
            if step >= SETTLING_STEPS and still_steps >= 2:
                return
        warnings.warn(f"An object of {self.task.name} still moves {step} steps after a reset", stacklevel=3)

    def _simulate(self, action: Array, *, settling: bool = False) -> None:
        """robosuite's step, bit for bit, with one forward pass per substep where it makes three, and no sensors."""
        import mujoco

        inner = self.inner
        inner.sim.forward = lambda: None  # The controller asks for one, and mj_step1 has just done that work.
        try:
            for substep in range(int(inner.control_timestep / inner.model_timestep)):
                mujoco.mj_step1(self.model, self.data)
                if substep:
                    self._arm.follow(action)
                else:
                    inner.robots[0].control(action, policy_step=True)
                mujoco.mj_step2(self.model, self.data)
                if settling:
                    self._loose.limit_speeds()
        finally:
            del inner.sim.forward
        inner._post_process()

    def _observe(self) -> Observation:
        from robosuite.utils.transform_utils import quat2axisangle

        robot, data = self.inner.robots[0], self.data
        rotation = quat2axisangle(data.body(robot.robot_model.eef_name).xquat[[1, 2, 3, 0]])
        state = [data.site_xpos[robot.eef_site_id], rotation, data.qpos[robot._ref_gripper_joint_pos_indexes]]
        objects = data.xpos[[self.inner.obj_body_id[name] for name in self.object_names]]
        return {"state": np.concatenate(state, dtype=np.float32), "objects": objects.ravel().astype(np.float32)}

    def _viewpoint(self, name: str, state: Snapshot) -> MjvCamera:
        import mujoco

        check_choice("camera", name, self.inner.sim.model.camera_names)
        camera = mujoco.MjvCamera()
        camera.type, camera.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, self.model.camera(name).id
        return camera


@contextmanager
def _global_seed(seed: int) -> Iterator[None]:
    """LIBERO draws from NumPy's global generator, which the trainer uses too."""
    saved = np.random.get_state()
    np.random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(saved)
