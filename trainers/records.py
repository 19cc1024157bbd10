"""The record that each run keeps in its folder."""

import json
import platform
import time
from collections.abc import Iterator
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from verifier_rl.configs.presets import Run
from verifier_rl.rewards.storage import read_json, write_json
from verifier_rl.rewards.verifier import Verifier

FORMAT_VERSION = 1
RECORD = "run.json"
SAMPLE = "sample.npz"
"""A rollout of the final policy. Its curve is in the record."""
_PACKAGES = {"verifier-rl", "torch", "transformers", "trl", "stable-baselines3", "gymnasium", "mujoco", "hf-libero"}


class RunRecord:
    """A folder that holds a run with the same settings is resumed. One with other settings is refused."""

    def __init__(self, folder: Path, config: Run) -> None:
        self.path = folder / RECORD
        settings = plain(config)
        self.data: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "config": settings,
            "versions": {"python": platform.python_version(), **dict(_versions())},
            "verifier": None,
            "complete": False,
            "seconds": 0.0,
            "usage": {},
            "curve": [],
        }
        if self.path.exists():
            self.data = read_json(self.path, FORMAT_VERSION)
            refuse_other_settings(folder, self.data["config"], settings)
        self._began, self._usage_before = time.monotonic() - self.data["seconds"], self.data["usage"]

    def save(self, verifier: Any = None, **changes: Any) -> None:
        self.data |= {"seconds": time.monotonic() - self._began, **changes}
        if isinstance(verifier, Verifier):
            used = asdict(verifier.usage)
            self.data["usage"] = {name: value + self._usage_before.get(name, 0) for name, value in used.items()}
            self.data["verifier"] = verifier.backend.identity
        elif verifier is not None:
            self.data["verifier"] = {"model": type(verifier).__name__}
        write_json(self.path, self.data)


def plain(config: Run) -> dict[str, Any]:
    settings: dict[str, Any] = json.loads(json.dumps(asdict(config)))
    return settings


def refuse_other_settings(folder: Path, stored: dict[str, Any], wanted: dict[str, Any]) -> None:
    if changed := list(_differences(stored, wanted)):
        raise ValueError(f"{folder} holds a run with other settings ({'; '.join(changed)}). Choose another folder.")


def _differences(stored: dict[str, Any], wanted: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for name, old in stored.items():
        new = wanted.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _differences(old, new, f"{prefix}{name}.")
        elif old != new:
            yield f"{prefix}{name} was {old!r}, not {new!r}"


def _versions() -> Iterator[tuple[str, str]]:
    for name in sorted(_PACKAGES):
        if found := next(iter(metadata.distributions(name=name)), None):
            yield name, found.version
