"""Find the env, the policy or the function that a command's flag names."""

import pkgutil
import sys
from typing import Any

import gymnasium as gym

from verifier_rl.wrappers.task import Success


def named(name: str) -> Any:
    """What `MODULE:NAME` names. The module may be a file in the current folder."""
    _import_from_here()
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError) as error:
        raise ValueError(f"Cannot find {name}, which should be MODULE:NAME: {error}") from error


def make_env(name: str) -> gym.Env[Any, Any]:
    """The env with this Gymnasium id, which may start with `MODULE:`, ready to render."""
    _import_from_here()
    try:
        return gym.make(name, render_mode="rgb_array")
    except gym.error.Error as error:
        raise ValueError(f"Cannot make the env {name}: {error}") from error


def as_success(text: str | None) -> Success | None:
    """A function if the text is `MODULE:NAME`, and otherwise an info key."""
    return named(text) if text is not None and ":" in text else text


def _import_from_here() -> None:
    if "" not in sys.path:
        sys.path.append("")
