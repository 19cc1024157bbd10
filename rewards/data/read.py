"""Read rollouts or solutions, whichever a source holds."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from verifier_rl.rewards.data.read_rollouts import holds_rollouts, read_rollouts
from verifier_rl.rewards.data.read_solutions import read_solutions
from verifier_rl.rewards.data.solutions import Problem
from verifier_rl.rewards.data.tables import SUFFIXES
from verifier_rl.rewards.rollouts import Rollout


def read_data(
    source: str | os.PathLike[str], frames: int, *, labelled: bool, task: str | None = None, cameras: Sequence[str] = ()
) -> Iterable[Rollout] | list[Problem]:
    """The rollouts, one at a time and with at most `frames` frames each, or the problems."""
    path = Path(source)
    if path.exists() and holds_rollouts(path):
        return read_rollouts(path, frames, task, cameras, labelled=labelled)
    if path.is_dir() and not any(file.suffix.lower() in (*SUFFIXES, ".arrow") for file in path.rglob("*")):
        raise ValueError(f"{path} holds no rollouts (.npz, video, LeRobot) and no tables ({', '.join(SUFFIXES)})")
    return read_solutions(os.fspath(source), labelled=labelled)
