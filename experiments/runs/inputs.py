"""Describe what a run's settings only point to, so that a resumed run is known to be the same experiment."""

import hashlib
import inspect
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import gymnasium as gym

from verifier_rl.configs.grpo import GrpoRun
from verifier_rl.configs.presets import Run
from verifier_rl.rewards.verifier import Verifier


def describe_inputs(
    config: Run, make_env: Callable[[], gym.Env[Any, Any]] | None, verifier: object, task: str | None
) -> dict[str, object]:
    """Checksums of the files that the settings name, and what can be told of the user's own env and verifier."""
    named = {"rubric": config.verifier.rubric}
    if isinstance(config, GrpoRun):
        named |= {"data": config.data, "eval_data": config.eval_data}
    inputs: dict[str, object] = {name: _checksum(Path(x)) for name, x in named.items() if x and Path(x).is_file()}
    if make_env is not None:
        with closing(make_env()) as env:
            spaces = {"observations": str(env.observation_space), "actions": str(env.action_space)}
            limit = env.spec and env.spec.max_episode_steps
            inputs["env"] = _arguments(env.unwrapped) | spaces | {"task": task, "time_limit": limit}
    if isinstance(verifier, Verifier):
        identity, rubric = verifier.backend.identity, hashlib.sha256(repr(verifier.rubric).encode()).hexdigest()[:16]
        model = identity.get("read_out") or identity.get("weights") or identity.get("model")
        inputs["verifier"] = {"class": "Verifier", "model": model, "rubric": rubric}
    elif verifier is not None:
        inputs["verifier"] = _arguments(verifier)
    return inputs


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _arguments(thing: object) -> dict[str, object]:
    """Its class, and those of its constructor's arguments that it keeps as plain values under the same names."""
    kept = {name: getattr(thing, name, None) for name in inspect.signature(type(thing).__init__).parameters}
    plain = {name: repr(value) for name, value in kept.items() if isinstance(value, str | int | float)}
    return {"class": type(thing).__name__, **plain}
