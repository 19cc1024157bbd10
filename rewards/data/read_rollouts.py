"""Read rollouts from .npz files, videos, or a LeRobot data set."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from verifier_rl.rewards.data.lerobot import is_lerobot, read_lerobot
from verifier_rl.rewards.data.video import VIDEO_SUFFIXES, read_video, shrink
from verifier_rl.rewards.progress.shaping import evenly_spaced
from verifier_rl.rewards.rollouts import FORMAT_VERSION, Rollout
from verifier_rl.rewards.storage import check_version

SUFFIXES = (".npz", *VIDEO_SUFFIXES)
_ARRAYS = {"format_version", "frames", "instruction", "success", "steps", "env_rewards", "terminated"}
_OUTCOME = re.compile(
    r"(?<![a-z])(?:(fail(?:ed|ures?|s)?|(?:un|no[nt]?[ _-]?)success(?:ful)?)|success(?:es|ful)?)(?![a-z])"
    r"(?:[ _=-]*(true|false))?"
)


def rollout_files(path: Path) -> list[Path]:
    """The .npz files and videos at or below the path.

    Hidden files, such as those that macOS leaves beside each real one, are passed over.
    """
    found = [path] if path.is_file() else sorted(path.rglob("*"))
    hidden = {file for file in found if any(part.startswith(".") for part in file.relative_to(path).parts)}
    return [file for file in found if file.suffix.lower() in SUFFIXES and file not in hidden]


def holds_rollouts(path: Path) -> bool:
    """Whether the path is, or holds, anything that `read_rollouts` reads."""
    return is_lerobot(path) or bool(rollout_files(path))


def read_rollouts(
    path: Path, frames: int | None, task: str | None = None, camera: str | None = None
) -> Iterator[Rollout]:
    """Each rollout with at most `frames` evenly spaced frames. `task` overrides the stored instructions."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if is_lerobot(path):
        rollouts = read_lerobot(path, frames, camera)
    elif files := rollout_files(path):
        rollouts = (_read_file(file, frames) for file in files)
    else:
        raise ValueError(f"{path} holds no rollouts: no {', '.join(SUFFIXES)} file, and no LeRobot meta/info.json")
    for rollout in rollouts:
        if not (task or rollout.task):
            raise ValueError(f"{rollout.name} holds no instruction. Say what the task is with --task.")
        if len(rollout.frames) < 2:
            raise ValueError(f"{rollout.name} has only one frame")
        yield replace(rollout, task=task or rollout.task)


def _read_file(file: Path, count: int | None) -> Rollout:
    if file.suffix.lower() != ".npz":
        steps, pictures = read_video(file, count)
        return Rollout("", pictures, _outcome_in_name(file), steps, name=str(file))
    try:
        with np.load(file) as archive:
            arrays: dict[str, Any] = {name.lower(): archive[name] for name in archive.files if name.lower() in _ARRAYS}
            names = ", ".join(archive.files)
    except (ValueError, OSError, EOFError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{file} is not a readable .npz file: {error}") from error
    check_version(file, int(arrays.get("format_version", FORMAT_VERSION)), FORMAT_VERSION)
    if (frames := arrays.get("frames")) is None:
        raise ValueError(f"{file} has no array named frames; it has {names}")
    if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[-1] not in (3, 4) or not frames.size:
        raise ValueError(f"{file}: frames must be uint8 [time, height, width, 3], not {frames.dtype} {frames.shape}")
    kept = evenly_spaced(len(frames), count or len(frames))
    success = _outcome_in_name(file)
    if "success" in arrays:
        flags = arrays["success"].ravel()
        if flags.dtype.kind not in "biuf" or not flags.size or not np.isin(flags, (0, 1)).all():
            raise ValueError(f"{file}: success must be true or false, not {arrays['success']}")
        success = bool(flags[-1])
    instructions = {x.decode() if isinstance(x, bytes) else str(x) for x in np.ravel(arrays.get("instruction", ""))}
    if len(instructions) != 1:
        raise ValueError(f"{file} must hold one instruction, not {len(instructions)}")
    return Rollout(
        instructions.pop().strip(),
        np.stack([shrink(frames[index]) for index in kept]),
        success,
        arrays["steps"][kept].tolist() if len(arrays.get("steps", ())) == len(frames) else kept,
        arrays.get("env_rewards", np.zeros(0)),
        bool(np.any(arrays.get("terminated", False))),
        str(file),
    )


def _outcome_in_name(file: Path) -> bool | None:
    """From a word such as success or fail in the file's name, or else in its folder's."""
    for name in (file.stem, file.parent.name):
        outcomes = set()
        for failure_word, flag in _OUTCOME.findall(name.lower()):
            says_success = not failure_word
            outcomes.add(not says_success if flag == "false" else says_success)
        if outcomes:
            return outcomes.pop() if len(outcomes) == 1 else None
    return None
