"""Read rollouts from .npz files, videos, or a LeRobot data set."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from verifier_rl.rewards.data.file_names import outcomes_in_names, short_name, views_in_names
from verifier_rl.rewards.data.lerobot import LeRobotData, is_lerobot
from verifier_rl.rewards.data.video import VIDEO_SUFFIXES, Video, shrink
from verifier_rl.rewards.progress.outcomes import goal_index
from verifier_rl.rewards.progress.shaping import evenly_spaced
from verifier_rl.rewards.rollouts import FORMAT_VERSION, Rollout
from verifier_rl.rewards.scoring.evidence import Frame, side_by_side
from verifier_rl.rewards.storage import check_version

SUFFIXES = (".npz", *VIDEO_SUFFIXES)
_FLAGS = ("success", "is_success", "next.success", "successes", "succeeded")
_ARRAYS = {
    *("format_version", "frames", "instruction", "steps", "env_rewards", "terminated", "goal_step", "cameras"),
    *_FLAGS,
}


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
    path: Path, frames: int | None, task: str | None = None, cameras: Sequence[str] = (), *, labelled: bool = True
) -> Iterator[Rollout]:
    """Each rollout with at most `frames` evenly spaced frames, one at a time.

    `task` overrides the stored instructions. Unless the outcomes are needed (`labelled`), an unclear one is unknown.
    """
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if is_lerobot(path):
        rollouts = LeRobotData(path, cameras).rollouts(frames)
    elif files := rollout_files(path):
        rollouts = _read_files(files, path, frames, cameras, labelled)
    else:
        raise ValueError(f"{path} holds no rollouts: no {', '.join(SUFFIXES)} file, and no LeRobot meta/info.json")
    for rollout in rollouts:
        if not (task or rollout.task):
            raise ValueError(f"{rollout.name} holds no instruction. Say what the task is with --task.")
        if len(rollout.frames) < 2:
            raise ValueError(f"{rollout.name} has only one frame")
        yield replace(rollout, task=task or rollout.task)


def read_npz(file: Path, count: int | None, cameras: Sequence[str] = ()) -> Rollout:
    """One `.npz` file's rollout, with no look at its name."""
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
    instructions = {x.decode() if isinstance(x, bytes) else str(x) for x in np.ravel(arrays.get("instruction", ""))}
    if len(instructions) != 1:
        raise ValueError(f"{file} must hold one instruction, not {len(instructions)}")
    kept = evenly_spaced(len(frames), count or len(frames))
    steps = arrays["steps"] if len(arrays.get("steps", ())) == len(frames) else np.arange(len(frames))
    success, goal_step = _stored_outcome(file, arrays, steps.tolist())
    pictures, shown = _chosen_views(file, frames[kept], tuple(map(str, arrays.get("cameras", ()))), cameras)
    return Rollout(
        instructions.pop().strip(),
        np.stack([shrink(picture) for picture in pictures]),
        success,
        steps[kept].tolist(),
        arrays.get("env_rewards", np.zeros(0)),
        bool(np.any(arrays.get("terminated", False))),
        str(file),
        goal_step,
        shown,
    )


def _read_files(
    files: list[Path], root: Path, count: int | None, cameras: Sequence[str], labelled: bool
) -> Iterator[Rollout]:
    outcomes = outcomes_in_names(files, root)
    videos = [file for file in files if file.suffix.lower() != ".npz"]
    views = {next(iter(each.values())): each for each in views_in_names(videos, root, cameras)}
    for file in files:
        if file.suffix.lower() == ".npz":
            rollout = read_npz(file, count, cameras)
        elif file in views:
            rollout = _read_views(views[file], count)
        else:
            continue
        outcome = outcomes[file] if rollout.success is None else rollout.success
        if isinstance(outcome, ValueError) and labelled:
            raise outcome
        yield replace(rollout, success=None if isinstance(outcome, ValueError) else outcome)


def _read_views(files: dict[str, Path], count: int | None) -> Rollout:
    videos, name = [Video(file) for file in files.values()], str(next(iter(files.values())))
    steps, columns = evenly_spaced(len(videos[0]), count or len(videos[0])), []
    for video in videos:  # Cameras may differ in their rates.
        own_steps = np.interp(steps, [0, steps[-1]], [0, len(video) - 1]).round().astype(int).tolist()
        columns.append(list(video.frames(video.shown_at(own_steps))))
    frames = np.stack([side_by_side(views) for views in zip(*columns, strict=True)])
    return Rollout("", frames, steps=steps, name=name, cameras=tuple(filter(None, files)))


def _stored_outcome(file: Path, arrays: dict[str, Any], steps: list[int]) -> tuple[bool | None, int | None]:
    """The success and the goal's step, from one flag, or from one for each frame or each step."""
    if (key := next((name for name in _FLAGS if name in arrays), None)) is None:
        return None, None
    flags = arrays[key].ravel()
    if flags.dtype.kind not in "biuf" or not flags.size or not np.isin(flags, (0, 1)).all():
        raise ValueError(f"{file}: {key} must be true or false, not {arrays[key]}")
    if not flags[-1]:
        return False, None
    if "goal_step" in arrays:
        return True, int(arrays["goal_step"])
    first = goal_index(flags) or 0
    if len(flags) == len(steps):
        return True, steps[first]
    return True, first + 1 if len(flags) == steps[-1] > 1 else None


def _chosen_views(
    file: Path, frames: Frame, stored: tuple[str, ...], cameras: Sequence[str]
) -> tuple[Frame, tuple[str, ...]]:
    if not (stored and cameras):
        return frames, stored
    views = dict(zip(map(short_name, stored), np.array_split(frames, len(stored), axis=2), strict=True))
    if missing := [camera for camera in cameras if short_name(camera) not in views]:
        raise ValueError(f"{file} has no camera {missing[0]!r}; it has {', '.join(stored)}")
    return np.concatenate([views[short_name(camera)] for camera in cameras], axis=2), tuple(cameras)
