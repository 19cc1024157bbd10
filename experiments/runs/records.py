"""The record that each run keeps in its folder."""

import json
import platform
import time
from collections.abc import Iterator
from dataclasses import asdict
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import Any

from verifier_rl.configs.presets import Run
from verifier_rl.rewards.storage import read_json, write_json
from verifier_rl.rewards.verifier import Verifier

FORMAT_VERSION = 1
RECORD = "run.json"
SAMPLE = "sample.npz"
"""A rollout of the final policy. Its curve is in the record."""
_PACKAGES = ("gymnasium", "hf-libero", "mujoco", "stable-baselines3", "torch", "transformers", "trl", "verifier-rl")


class RunRecord:
    """A folder that holds a run with the same settings is resumed. One with other settings is refused."""

    def __init__(self, folder: Path, config: Run) -> None:
        self.path = folder / RECORD
        settings = plain(config)
        self.data: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "config": settings,
            "versions": _versions(),
            "verifier": None,
            "complete": False,
            "seconds": 0.0,
            "usage": {},
            "curve": [],
        }
        if self.path.exists():
            self.data = read_json(self.path, FORMAT_VERSION)
            refuse_other_settings(folder, self.data["config"], settings)
        self.data["stretches"] = stretches(self.data)
        self._began, self._usage_before = time.monotonic() - self.data["seconds"], self.data["usage"]

    def begin_stretch(self, step: int) -> None:
        """Note which packages train from this step on. A stretch that left no checkpoint is forgotten."""
        kept = [stretch for stretch in self.data["stretches"] if stretch["from_step"] < step]
        if not kept or kept[-1]["versions"] != _versions():
            kept.append({"from_step": step, "versions": _versions()})
        self.data |= {"stretches": kept, "versions": kept[0]["versions"]}

    def save(self, verifier: Any = None, **changes: Any) -> None:
        self.data |= {"seconds": time.monotonic() - self._began, **changes}
        if isinstance(verifier, Verifier):
            used = asdict(verifier.usage)
            self.data["usage"] = {name: value + self._usage_before.get(name, 0) for name, value in used.items()}
            self.data["verifier"] = verifier.backend.identity
        elif verifier is not None:
            self.data["verifier"] = {"model": type(verifier).__name__}
        write_json(self.path, self.data)


def stretches(record: dict[str, Any]) -> list[dict[str, Any]]:
    """The package versions that a run trained on, each `from_step`. Release 0.1.0 noted only those at the start."""
    return list(record.get("stretches") or [{"from_step": 0, "versions": record["versions"]}])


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


def _versions() -> dict[str, str]:
    installed = {name: found.version for name in _PACKAGES for found in islice(metadata.distributions(name=name), 1)}
    return {"python": platform.python_version(), **installed}
