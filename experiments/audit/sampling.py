"""Read the data of an audit, and draw its sample."""

import os
from bisect import insort
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from operator import itemgetter
from pathlib import Path

import numpy as np

from verifier_rl.configs.fit import AuditConfig
from verifier_rl.rewards.data.fingerprints import fingerprint
from verifier_rl.rewards.data.read_rollouts import holds_rollouts, read_rollouts
from verifier_rl.rewards.data.read_solutions import read_solutions
from verifier_rl.rewards.data.solutions import Problem
from verifier_rl.rewards.data.tables import SUFFIXES
from verifier_rl.rewards.progress.shaping import evenly_spaced
from verifier_rl.rewards.rollouts import Rollout


@dataclass(frozen=True)
class Sample:
    """The rollouts or the problems that an audit scores."""

    items: list[Rollout | Problem]
    held_out: bool
    """Whether they are new to the verifier."""
    notes: list[str]


def read_data(
    source: str | os.PathLike[str], frames: int, *, labelled: bool, task: str | None = None, camera: str | None = None
) -> Iterable[Rollout] | list[Problem]:
    """Read rollouts or solutions, whichever the source holds."""
    path = Path(source)
    if path.exists() and holds_rollouts(path):
        return read_rollouts(path, frames, task, camera)
    if path.is_dir() and not any(file.suffix.lower() in (*SUFFIXES, ".arrow") for file in path.rglob("*")):
        raise ValueError(f"{path} holds no rollouts (.npz, video, LeRobot) and no tables ({', '.join(SUFFIXES)})")
    return read_solutions(os.fspath(source), labelled=labelled)


def draw_sample(data: Iterable[Rollout | Problem], fitted_on: Collection[str], config: AuditConfig) -> Sample:
    """Draw at random, holding no more than the sample in memory.

    Items whose fingerprints are in `fitted_on` are used only if there are no others.
    """
    rng = np.random.default_rng(config.sample_seed)
    new: list[tuple[float, Rollout | Problem]] = []
    familiar: list[tuple[float, Rollout | Problem]] = []
    familiar_count = 0
    for item in data:
        if isinstance(item, Rollout):
            item = replace(item, frames=item.frames[evenly_spaced(len(item.frames), config.frames)], steps=())
        pool = new
        if fitted_on and fingerprint(item) in fitted_on:
            pool = familiar
            familiar_count += 1
        # The items with the lowest random keys are a uniform sample.
        insort(pool, (rng.random(), item), key=itemgetter(0))
        if 0 < config.limit < len(pool):
            pool.pop()
    if new:
        notes = [f"Left out {familiar_count} that the verifier was fitted on."] if familiar else []
        return Sample([item for _, item in new], held_out=True, notes=notes)
    if familiar:
        note = "The verifier was fitted on all of this data, so these figures flatter it. Audit it on new data."
        return Sample([item for _, item in familiar], held_out=False, notes=[note])
    raise ValueError("There is nothing to audit on")
