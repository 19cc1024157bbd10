"""Run robosuite 1.4 and Gymnasium-Robotics 1.4 on a current MuJoCo.

Each of their modules that needs the older API gets its own view of `mujoco`. The real module is not changed.
"""

from enum import IntEnum
from importlib import import_module
from types import ModuleType
from typing import Any


def bridge_robosuite() -> None:
    """Call this before a robosuite env is built."""
    bindings = _show_older_mujoco("robosuite.utils.binding_utils")
    _show_older_mujoco("robosuite.controllers.base_controller")
    # The controller reads `qM` only to hand it to `mj_fullM`, which now wants the whole data.
    bindings.MjData.qM = property(lambda wrapper: wrapper._data)


def bridge_gymnasium_robotics(mujoco_utils: ModuleType) -> None:
    """The package calls this once Gymnasium-Robotics has imported that module."""
    _show_older_mujoco(mujoco_utils.__name__)


def _show_older_mujoco(module_name: str) -> Any:
    import mujoco

    view = ModuleType("mujoco")
    vars(view).update(
        vars(mujoco),
        # MuJoCo's own enums no longer equal NumPy's integers, so `joint_type in (HINGE, SLIDE)` would be false.
        mjtJoint=IntEnum("mjtJoint", {name: int(value) for name, value in mujoco.mjtJoint.__members__.items()}),
        mj_fullM=lambda model, out, data: mujoco.mj_fullM(model, data, out),
    )
    module = import_module(module_name)
    vars(module)["mujoco"] = view
    return module
