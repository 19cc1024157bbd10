"""Check a robot run's simulator and base policy."""

import json
from importlib.util import find_spec
from pathlib import Path

from verifier_rl.configs.robot import RobotRun
from verifier_rl.experiments.check.machine import Needs
from verifier_rl.rewards.errors import needs_extra

_PACKAGES = {"fetch": "gymnasium_robotics", "libero": "libero", "metaworld": "metaworld"}
_PI0_BYTES = 3.5e9 * 4
"""Its weights in float32."""


def check_simulator(config: RobotRun) -> str:
    """The env's package is installed, and MuJoCo can draw."""
    from verifier_rl.wrappers.envs.base import Renderer, choose_renderer

    choose_renderer()
    require_package(_PACKAGES[config.env], config.env)
    with needs_extra(config.env):
        import mujoco
    Renderer(mujoco.MjModel.from_xml_string("<mujoco/>"), 16).close()
    return f"MuJoCo {mujoco.__version__} can render"


def check_pi0(checkpoint: str, needs: Needs) -> str:
    """The checkpoint is a π0 with normalisation statistics, and its tokenizer can be had."""
    from verifier_rl.experiments.check.models import note_download, small_file

    require_package("lerobot", "pi0")
    if (kind := json.loads(small_file(checkpoint, "config.json").read_bytes()).get("type")) != "pi0":
        raise ValueError(f"{checkpoint} holds a policy of type {kind!r}, not pi0")
    steps = json.loads(small_file(checkpoint, "policy_preprocessor.json").read_bytes())["steps"]
    if not any(step.get("registry_name") == "normalizer_processor" and step.get("state_file") for step in steps):
        raise ValueError(f"{checkpoint} has no normalisation statistics. Use one that was fine-tuned on LIBERO.")
    for step in steps:
        if (tokenizer := step.get("config", {}).get("tokenizer_name")) and not step.get("artifacts"):
            small_file(tokenizer.partition("@")[0], "tokenizer_config.json")
    weights = Path(checkpoint, "model.safetensors")
    needs.memory["π0"] = weights.stat().st_size if weights.is_file() else _PI0_BYTES
    needs.advice.append("A server on the same GPU must leave that much free.")
    note_download(checkpoint, _PI0_BYTES, needs)
    return f"{checkpoint} has its statistics and its tokenizer"


def require_package(package: str, extra: str) -> None:
    """Name the extra for a package that is missing, without the time that importing it takes."""
    with needs_extra(extra):
        if find_spec(package) is None:
            raise ModuleNotFoundError(name=package)
