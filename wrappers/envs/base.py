"""Headless rendering of MuJoCo states, on demand."""

import atexit
import ctypes.util
import os
import sys
import threading
import weakref
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from verifier_rl.configs.checks import check_int
from verifier_rl.rewards.scoring.evidence import Frame

if TYPE_CHECKING:
    from mujoco import MjData, MjModel, MjvCamera

type Array = NDArray[Any]
type Observation = dict[str, Any]
type Snapshot = dict[str, Array]

_INSTALL = "On Debian or Ubuntu: apt-get install libegl1 libegl-mesa0 libgl1-mesa-dri libgl1 (or libosmesa6)"


def choose_renderer() -> None:
    """Set MUJOCO_GL, unless the user did. Call this before MuJoCo is imported."""
    if sys.platform == "linux" and not os.environ.get("MUJOCO_GL"):
        found = [name.lower() for name in ("EGL", "OSMesa") if ctypes.util.find_library(name)]
        if not found:
            raise RuntimeError(f"No headless renderer is installed. {_INSTALL}")
        os.environ["MUJOCO_GL"] = found[0]
    # A CUDA build of torch imports triton with its first optimiser, and that crashes once Mesa's LLVM is loaded.
    with suppress(ImportError):
        __import__("triton")


class Renderer:
    """Draws joint positions of one model. It has its own GL context and data, so it disturbs no simulation."""

    def __init__(self, model: MjModel, size: int, hidden_groups: tuple[int, ...] = ()) -> None:
        import mujoco

        self._mujoco, self._model, self._data = mujoco, model, mujoco.MjData(model)
        backend = os.environ.get("MUJOCO_GL")
        try:
            # By name, since MuJoCo's own choice was fixed when it was first imported.
            module = __import__(f"mujoco.{backend}", fromlist=["GLContext"]) if backend in ("egl", "osmesa") else mujoco
            self._gl = module.GLContext(size, size)
            self._gl.make_current()
        except Exception as error:
            raise RuntimeError(f"The {backend} renderer did not start: {error}. {_INSTALL}") from error
        model.vis.global_.offwidth = model.vis.global_.offheight = size
        self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_100)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        self._scene, self._options = mujoco.MjvScene(model, maxgeom=2000), mujoco.MjvOption()
        self._options.geomgroup[list(hidden_groups)] = 0
        self.size, self._thread = size, threading.get_ident()
        self.close = weakref.finalize(self, _free, self._gl, self._context)
        atexit.register(self.close)  # Registered after MuJoCo's own hook, so it runs while the display is still open.

    def draw(self, state: Snapshot, camera: MjvCamera, size: int) -> Frame:
        """An upright image."""
        if threading.get_ident() != self._thread:
            raise RuntimeError("An env must always render from the same thread: OpenGL gives wrong frames otherwise")
        mujoco, model, data = self._mujoco, self._model, self._data
        live = model.site_pos.copy(), model.site_rgba.copy()
        data.qpos[:], model.site_pos[:], model.site_rgba[:] = state["qpos"], state["site_pos"], state["site_rgba"]
        for stage in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_camlight):
            stage(model, data)
        mujoco.mjv_updateScene(model, data, self._options, None, camera, mujoco.mjtCatBit.mjCAT_ALL, self._scene)
        model.site_pos[:], model.site_rgba[:] = live
        viewport, pixels = mujoco.MjrRect(0, 0, size, size), np.empty((size, size, 3), np.uint8)
        self._gl.make_current()
        mujoco.mjr_render(viewport, self._scene, self._context)
        mujoco.mjr_readPixels(pixels, None, viewport, self._context)
        return pixels[::-1].copy()


def _free(gl: Any, context: Any) -> None:
    """Textures are freed in whichever GL context is current: in another env's, that would corrupt its frames."""
    try:
        gl.make_current()
    except Exception:  # The garbage collector is on another thread, or the display is closed already.
        return
    context.free()
    gl.free()


class CameraEnv[Obs = Observation](gym.Env[Obs, Array]):
    """A MuJoCo env that renders only when asked, and can render any earlier state of the running episode."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012
    instruction: str
    main_camera: str
    hidden_groups: tuple[int, ...] = ()

    def __init__(self, model: MjModel, data: MjData, render_mode: str | None, image_size: int) -> None:
        check_int("image_size", image_size, 16, 4096)
        self.model, self.data, self.render_mode, self.image_size = model, data, render_mode, image_size
        self._renderer: Renderer | None = None
        self._shown: Snapshot | None = None

    def snapshot(self) -> Snapshot:
        """All that a picture of this moment needs. It is valid until the next reset, which may move fixtures."""
        model = self.model
        return {"qpos": self.data.qpos.copy(), "site_pos": model.site_pos.copy(), "site_rgba": model.site_rgba.copy()}

    @contextmanager
    def showing(self, snapshot: Snapshot) -> Iterator[None]:
        """Within this block, `render` draws the snapshot."""
        self._shown = snapshot
        try:
            yield
        finally:
            self._shown = None

    def shown(self) -> Snapshot:
        """The state that `render` draws."""
        return self._shown or self.snapshot()

    def camera(self, name: str, size: int) -> Frame:
        """A square, upright image from the camera of that name."""
        if self._renderer is None or self._renderer.size < size:
            self._renderer = Renderer(self.model, max(size, self.image_size), self.hidden_groups)
        state = self.shown()
        return self._renderer.draw(state, self._viewpoint(name, state), size)

    def render(self) -> Frame | None:
        """The main camera's image."""
        return self.camera(self.main_camera, self.image_size) if self.render_mode else None

    def close(self) -> None:
        """Free the renderer."""
        if self._renderer is not None:
            self._renderer.close()
            self._renderer = None

    @abstractmethod
    def _viewpoint(self, name: str, state: Snapshot) -> MjvCamera:
        """The `MjvCamera` of that name."""
