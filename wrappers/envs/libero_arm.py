"""robosuite's control of a LIBERO arm, without the look-ups that it repeats 25 times a step."""

from typing import TYPE_CHECKING, Any

import numpy as np

from verifier_rl.wrappers.envs.base import Array

if TYPE_CHECKING:
    from mujoco import MjData, MjModel


class Arm:
    """Drives the robot between two goals, with the torques that its own `control` gives, bit for bit.

    Make a new one after each reset, which replaces the robot's controller.
    """

    def __init__(self, robot: Any, model: MjModel, data: MjData) -> None:
        import mujoco

        self._mujoco, self._model, self._data = mujoco, model, data
        self._controller, self._gripper = robot.controller, robot.gripper
        self._site = model.site(self._controller.eef_name).id
        self._positions, self._dofs = np.array(self._controller.qpos_index), np.array(self._controller.qvel_index)
        self._motors, self._limits = np.array(robot._ref_joint_actuator_indexes), robot.torque_limits
        self._fingers = np.array([model.actuator(name).id for name in self._gripper.actuators])
        low, high = model.actuator_ctrlrange[self._fingers].T
        self._finger_middle, self._finger_reach = 0.5 * (high + low), 0.5 * (high - low)
        self._jacobians, self._masses = np.zeros((2, 3, model.nv)), np.zeros((model.nv, model.nv))

    def follow(self, action: Array) -> None:
        """Set the controls for one substep, towards the goal that `action` has already set."""
        self._show_state()
        controls = self._data.ctrl
        controls[self._motors] = self._controller.run_controller().clip(*self._limits)
        opening = self._gripper.format_action(action[-1:])
        controls[self._fingers] = self._finger_middle + self._finger_reach * opening

    def _show_state(self) -> None:
        """Tell the controller what it would otherwise look up by name, with four Jacobians where one does."""
        controller, data, dofs = self._controller, self._data, self._dofs
        linear, angular = self._jacobians
        self._mujoco.mj_jacSite(self._model, data, linear, angular, self._site)
        self._mujoco.mj_fullM(self._model, data, self._masses)
        controller.ee_pos = data.site_xpos[self._site].copy()
        controller.ee_ori_mat = data.site_xmat[self._site].reshape(3, 3).copy()
        controller.ee_pos_vel, controller.ee_ori_vel = linear.dot(data.qvel), angular.dot(data.qvel)
        controller.joint_pos, controller.joint_vel = data.qpos[self._positions], data.qvel[dofs]
        controller.J_pos, controller.J_ori = linear[:, dofs], angular[:, dofs]
        controller.J_full = np.concatenate([controller.J_pos, controller.J_ori])
        controller.mass_matrix = self._masses[dofs][:, dofs]
        controller.new_update = False
