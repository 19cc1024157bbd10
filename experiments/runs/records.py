"""The record that each run keeps in its folder."""

import json
import os
import platform
import shutil
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from importlib import metadata
from pathlib import Path
from typing import Any, TypedDict

from filelock import FileLock, Timeout

from verifier_rl.configs.presets import Run
from verifier_rl.configs.robot import RobotRun
from verifier_rl.rewards.backends.base import Usage
from verifier_rl.rewards.storage import read_json, write_json
from verifier_rl.rewards.verifier import Verifier

FORMAT_VERSION = 1
RECORD = "run.json"
SAMPLE = "sample.npz"
"""A rollout of the final policy. Its curve is in the record."""
_PACKAGES = ("gymnasium", "hf-libero", "mujoco", "stable-baselines3", "torch", "transformers", "trl", "verifier-rl")
_FREE = {"loggers"} | {
    f"verifier.{name}"
    for name in ("timeout", "retries", "concurrency", "batch_tokens", "device", "cache", "max_cost", "key_variable")
}

type Record = dict[str, Any]
"""What `run.json` holds. Robot and GRPO runs each add keys of their own."""


class Stretch(TypedDict):
    """The package versions that a run trained on, from one step until the next stretch."""

    from_step: int
    versions: dict[str, str]


class RunRecord:
    """A run's `run.json`. A folder that holds a run with the same settings is resumed, and any other is refused."""

    def __init__(self, folder: Path, config: Run, inputs: Mapping[str, object], unused: Collection[str] = ()) -> None:
        self.path = folder / RECORD
        settings = plain(config) | {"inputs": inputs}
        self.data: Record = {
            "format_version": FORMAT_VERSION,
            "config": plain(config, unused) | {"inputs": inputs},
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
        self._began = time.monotonic() - self.data["seconds"]
        self._usage_before = dict(self.data["usage"])

    def refuse_other_weights(self, verifier: object) -> None:
        """A model's name may have come to mean other weights since the run began."""
        before = self.data["verifier"] or {}
        now = verifier.backend.identity if isinstance(verifier, Verifier) and self.data["curve"] else {}
        if before.get("dtype") == now.get("dtype"):
            marks = {name: before[name] for name in ("weights", "read_out") if name in before and name in now}
            refuse_other_settings(self.path.parent, {"verifier": marks}, {"verifier": now})

    def resume_usage(self, verifier: object, usage: Mapping[str, Any] | None) -> None:
        """Go on from a checkpoint's usage, or else the record's. A new verifier takes it on, so that its cap holds."""
        self._usage_before = dict(self._usage_before if usage is None else usage)
        if isinstance(verifier, Verifier) and verifier.usage == Usage():
            vars(verifier.usage).update(self._usage_before)
            self._usage_before = {}

    def usage(self, verifier: object) -> dict[str, Any]:
        """The verifier's work over all of the run."""
        used = asdict(verifier.usage) if isinstance(verifier, Verifier) else {}
        return self._usage_before | {name: value + self._usage_before.get(name, 0) for name, value in used.items()}

    def begin_stretch(self, step: int) -> None:
        """Note which packages train from this step on. A stretch that left no checkpoint is forgotten."""
        kept = [stretch for stretch in self.data["stretches"] if stretch["from_step"] < step]
        if not kept or kept[-1]["versions"] != _versions():
            kept.append({"from_step": step, "versions": _versions()})
        self.data |= {"stretches": kept, "versions": kept[0]["versions"]}

    def save(self, verifier: object = None, **changes: object) -> None:
        """Write the record with `changes`, the time spent so far, and the verifier's identity and usage."""
        self.data |= {"seconds": time.monotonic() - self._began, **changes}
        if isinstance(verifier, Verifier):
            self.data["usage"] = self.usage(verifier)
            self.data["verifier"] = verifier.backend.identity
        elif verifier is not None:
            self.data["verifier"] = {"model": type(verifier).__name__}
        write_json(self.path, self.data)


@contextmanager
def only_writer(folder: Path) -> Iterator[None]:
    """Refuse a second process in a run's folder, and clear what a killed one left. Further ranks take no lock."""
    if os.environ.get("RANK", "0") != "0":
        yield
        return
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / ".run.lock").acquire(blocking=False)
    except Timeout:
        raise ValueError(f"Another process is training in {folder}. Stop it, or choose another folder.") from None
    with held:
        for partial in (
            *folder.glob(".*.partial"),
            *folder.glob("rollouts/.*.partial"),
            *folder.glob("refitted/.*.partial"),
        ):
            if partial.is_dir():
                shutil.rmtree(partial)
            else:
                partial.unlink()
        yield


def read_record(folder: Path) -> Record:
    """Read the record of the run in `folder`."""
    return read_json(folder / RECORD, FORMAT_VERSION)


def is_complete(folder: Path) -> bool:
    """Whether `folder` holds a run that has finished."""
    return (folder / RECORD).exists() and bool(read_record(folder)["complete"])


def last_evaluated_step(folder: Path) -> int:
    """How far the run in `folder` had come at its last evaluation, or 0 before the first."""
    curve = whole_curve(read_record(folder)) if (folder / RECORD).exists() else []
    return curve[-1][0] if curve else 0


def whole_curve(record: Record) -> list[tuple[int, float]]:
    """The success at each evaluated step. A run that `stop_at` ended counts as staying where it was."""
    curve = [(point["step"], point["success"]) for point in record["curve"]]
    return curve + [(step, curve[-1][1]) for step in record.get("skipped_steps", ())]


def stretches(record: Record) -> list[Stretch]:
    """The package versions that a run trained on, each `from_step`. Release 0.1.0 noted only those at the start."""
    return list(record.get("stretches") or [{"from_step": 0, "versions": record["versions"]}])


def stored_settings(folder: Path) -> Mapping[str, object] | None:
    """The settings of the run in `folder`, if there is one."""
    return read_record(folder)["config"] if (folder / RECORD).exists() else None


def as_begun[R: Run](config: R, stored: Mapping[str, object] | None) -> R:
    """Release 0.1.0 had no refit, and one camera for Fetch. What it began goes on so, or one arm would mix two."""
    if isinstance(config, RobotRun) and stored is not None and "refit" not in stored:
        return replace(config, refit=False, camera=None)
    return config


def plain(config: Run, unused: Collection[str] = ()) -> dict[str, Any]:
    """The settings as they read back from JSON, but for those that the user's own parts leave `unused`."""
    settings: dict[str, Any] = json.loads(json.dumps(asdict(config)))
    return {name: value for name, value in settings.items() if name not in unused}


def refuse_other_settings(folder: Path, stored: Mapping[str, object], wanted: Mapping[str, object]) -> None:
    """Raise a `ValueError` that names each stored setting which differs from the wanted one."""
    if changed := list(_differences(stored, wanted)):
        raise ValueError(f"{folder} holds a run with other settings ({'; '.join(changed)}). Choose another folder.")


def _differences(stored: Mapping[str, object], wanted: Mapping[str, object], prefix: str = "") -> Iterator[str]:
    for name, old in stored.items():
        new = wanted.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _differences(old, new, f"{prefix}{name}.")
        elif old != new and not _is_free(f"{prefix}{name}", old, new):
            yield f"{prefix}{name} was {old!r}, not {new!r}"


def _is_free(setting: str, old: object, new: object) -> bool:
    """Whether the change leaves the experiment the same."""
    if setting in ("verifier.base_url", "verifier.analyst_url"):
        return old is not None and new is not None
    return setting in _FREE


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
