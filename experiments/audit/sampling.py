"""Draw the sample of an audit."""

from bisect import insort
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from operator import itemgetter

import numpy as np

from verifier_rl.configs.fit import AuditConfig
from verifier_rl.rewards.data.fingerprints import fingerprint
from verifier_rl.rewards.data.solutions import Problem
from verifier_rl.rewards.progress.outcomes import refuse_unknown_outcomes, time_labels
from verifier_rl.rewards.progress.shaping import evenly_spaced
from verifier_rl.rewards.rollouts import Rollout


@dataclass(frozen=True)
class Sample:
    """The rollouts or the problems that an audit scores."""

    items: list[Rollout | Problem]
    held_out: bool
    """Whether they are new to the verifier."""
    notes: list[str]


def draw_sample(data: Iterable[Rollout | Problem], fitted_on: Collection[str], config: AuditConfig) -> Sample:
    """Draw at random, holding no more than the sample in memory.

    Items whose fingerprints are in `fitted_on` are used only if there are no others.
    """
    rng = np.random.default_rng(config.sample_seed)
    new: list[tuple[float, Rollout | Problem]] = []
    familiar: list[tuple[float, Rollout | Problem]] = []
    familiar_count, outcomes = 0, []
    for item in data:
        pool = new
        if fitted_on and fingerprint(item) in fitted_on:
            pool = familiar
            familiar_count += 1
        if isinstance(item, Rollout):
            outcomes.append(replace(item, frames=np.zeros(0, np.uint8)))
            item = _up_to_the_goal(item, config.frames)
        # The items with the lowest random keys are a uniform sample.
        insort(pool, (rng.random(), item), key=itemgetter(0))
        if 0 < config.limit < len(pool):
            pool.pop()
    refuse_unknown_outcomes(outcomes)
    if new:
        notes = [f"Left out {familiar_count} that the verifier was fitted on."] if familiar else []
        return Sample([item for _, item in new], held_out=True, notes=notes)
    if familiar:
        note = "The verifier was fitted on all of this data, so these figures flatter it. Audit it on new data."
        return Sample([item for _, item in familiar], held_out=False, notes=[note])
    raise ValueError("There is nothing to audit on")


def _up_to_the_goal(rollout: Rollout, count: int) -> Rollout:
    """With at most `count` frames, and for a success none after its goal, where progress has no order."""
    length = len(rollout.frames) if rollout.success is False else int(time_labels(rollout).argmax()) + 1
    return replace(rollout, frames=rollout.frames[evenly_spaced(length, count)], steps=(), goal_step=None)
