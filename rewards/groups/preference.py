"""From a group's scores to the preference term of its rewards, and through a trainer's scaling unharmed."""

import re

import numpy as np

from verifier_rl.rewards.scoring.evidence import Floats

LIMIT = 4.0
"""No preference exceeds this, so that at weight 0.1 it and the format term together stay below a right answer's 1.
Groups of up to 17 never reach it."""

_MARKUP = re.compile(
    r"<\s*(?:/\s*)?(?:score|candidate)(?:[\W_]?[a-z0-9])?\s*>"
    r"|<[|｜][^<>\s]{1,40}[|｜]>|<(?:start|end)_of_\w+>|\[/?INST\]",
    re.IGNORECASE,
)


def standardise(scores: Floats, min_spread: float) -> Floats:
    """Z-scores, except that scores which differ by less than `min_spread` stay correspondingly small."""
    if not np.ptp(scores):
        return np.zeros(len(scores))
    standard: Floats = (scores - scores.mean()) / max(scores.std(), min_spread)
    return standard.clip(-LIMIT, LIMIT)


def tampers(completion: str, prompt: str) -> bool:
    """Whether a completion holds score tags, candidate tags or chat tokens that its prompt does not."""
    return any(markup.group() not in prompt for markup in _MARKUP.finditer(completion))


def undo_scaling(
    rewards: Floats, all_equally_correct: list[bool], *, per_group: bool, epsilon: float, ddof: int = 1
) -> Floats:
    """Rewards [groups, size] whose groups of equally correct answers keep their advantages after scaling.

    A trainer that divides by deviation + epsilon would blow up the small terms of a group whose answers are equally
    right. Shrinking such a group about its mean by c gives advantages c·d / (deviation + epsilon), which is d when
    c = deviation + epsilon. The deviation depends on c, so c is found as a fixed point.
    """
    means = rewards.mean(axis=1, keepdims=True)
    shrunk, factor = rewards, np.zeros((len(rewards), 1))
    for _ in range(100):
        shrunk = np.where(np.array(all_equally_correct)[:, None], means + factor * (rewards - means), rewards)
        deviation = shrunk.std(axis=1 if per_group else None, ddof=ddof, keepdims=True)
        factor = np.minimum(1, deviation + epsilon)
    return shrunk
