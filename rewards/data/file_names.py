"""What the names of rollout files and their folders say: the outcome, and the camera."""

import re
from collections.abc import Sequence
from pathlib import Path

_OUTCOME = re.compile(
    r"(?<![a-z])(?:(fail(?:ed|ures?|s)?|(?:un|no[nt]?[ _-]?)success(?:ful)?)|succe(?:ss(?:es|ful)?|eded))(?![a-z])"
    r"(?:[ _=:-]*(true|false|yes|no)(?![a-z])|[=:]([01])(?!\d))?"
)
_NUMBER_AFTER_OUTCOME = re.compile(r"(?:success|fail(?:ed|ure)?)[ _-]?(\d+)$")
_USUAL_CAMERAS = (
    r"(?:(?:left|right)[_-])?(?:front|wrist|side|top|overhead|agentview|eye_in_hand|birdview)(?:[_-](?:left|right))?"
    r"|(?:cam|camera|view)[_-]?(?:\d|left|right|high|low)"
)


def outcomes_in_names(files: Sequence[Path], root: Path) -> dict[Path, bool | ValueError | None]:
    """For each file, from a word such as success or fail in its name, or else in the nearest folder's up to `root`.

    A name that can be read both ways gives an error in place of its outcome.
    """
    numbers = {found[1] for file in files if (found := _NUMBER_AFTER_OUTCOME.search(file.stem.lower()))}
    outcomes: dict[Path, bool | ValueError | None] = {}
    for file in files:
        stem = file.stem.lower()
        # With an episode's number before it, and no 2 among its like, the digit may be a flag.
        if numbers <= {"0", "1"} and _NUMBER_AFTER_OUTCOME.search(stem) and len(re.findall(r"\d+", stem)) > 1:
            outcomes[file] = ValueError(f"{file}: its last digit may be a flag or a number. Write a flag as success=0.")
            continue
        folders = file.resolve().parents[: max(1, len(file.relative_to(root).parts))]
        said = next(filter(None, map(_outcomes_in, [stem, *(folder.name for folder in folders)])), set[bool]())
        both = ValueError(f"{file}: its name or its folder's says both success and failure")
        outcomes[file] = both if len(said) > 1 else next(iter(said), None)
    return outcomes


def views_in_names(files: Sequence[Path], root: Path, cameras: Sequence[str]) -> list[dict[str, Path]]:
    """The videos of each episode, by camera. Where the names show no cameras, each video is alone under "".

    With no `cameras` asked for, videos are one episode's views if their paths differ only in a usual camera's name.
    """
    names = {short_name(camera): camera for camera in cameras}
    episodes = _by_episode(files, root, "|".join(map(re.escape, names)) or _USUAL_CAMERAS)
    found = sorted({name for views in episodes for name in views} - {""})
    if not cameras:
        if all(len(views) == 1 for views in episodes):
            return [{"": file} for file in files]
        names = {name: name for name in found}
    elif found:
        episodes = [views for views in episodes if "" not in views]
    elif len(cameras) == 1 and all("" in views for views in _by_episode(files, root, _USUAL_CAMERAS)):
        return episodes
    for views in episodes:
        if missing := [name for name in names if name not in views]:
            file = next(iter(views.values()))
            raise ValueError(
                f"{file} has no video of the camera {missing[0]!r} beside it. Choose others with --camera."
            )
    return [{camera: views[name] for name, camera in names.items()} for views in episodes]


def short_name(camera: str) -> str:
    """What LeRobot's `observation.images.wrist`, a file's `Wrist` and an env's `wrist` have in common."""
    return camera.rpartition(".")[2].lower()


def _outcomes_in(name: str) -> set[bool]:
    return {
        (not failure_word) != (word in ("false", "no") or digit == "0")
        for failure_word, word, digit in _OUTCOME.findall(name.lower())
    }


def _by_episode(files: Sequence[Path], root: Path, cameras: str) -> list[dict[str, Path]]:
    pattern = re.compile(rf"(?<![a-z])(?:{cameras})(?![a-z\d])")
    episodes: dict[str, dict[str, Path]] = {}
    for file in files:
        name = (file.name if file == root else file.relative_to(root).as_posix()).lower()
        if found := list(pattern.finditer(name)):
            last = found[-1]
            episodes.setdefault(f"{name[: last.start()]}*{name[last.end() :]}", {})[last[0]] = file
        else:
            episodes[str(file)] = {"": file}
    return list(episodes.values())
