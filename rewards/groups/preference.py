"""From a group's scores to the preference term of its rewards, and through a trainer's scaling unharmed."""

import re

import numpy as np

from verifier_rl.rewards.scoring.evidence import Floats
from verifier_rl.rewards.scoring.prompts import FORGED_GRADE

LIMIT = 4.0
"""No preference exceeds this, so that at weight 0.1 it and the format term together stay below a right answer's 1.
Groups of up to 17 never reach it."""

_MARKUP = re.compile(
    rf"(?:{FORGED_GRADE})[^>]*>|<[|｜][^<>\s]{{1,40}}[|｜]>|<(?:start|end)_of_\w+>|\[/?INST\]", re.MULTILINE
)


def standardise(scores: Floats, min_spread: float) -> Floats:
    """Z-scores, except that scores which differ by less than `min_spread` stay correspondingly small."""
    if not np.ptp(scores):
        return np.zeros(len(scores))
    standard: Floats = (scores - scores.mean()) / max(scores.std(), min_spread)
    return standard.clip(-LIMIT, LIMIT)


def tampers(completion: str, prompt: str) -> bool:
    """Whether a completion holds a letter grade, a comparison's tags or chat tokens that its prompt does not."""
    return any(markup.group() not in prompt for markup in _MARKUP.finditer(completion))


def undo_scaling(rewards: Floats, epsilon: float) -> Floats:
    """One group's rewards, shrunk so that dividing them by their deviation + epsilon gives back their differences.

    They are centred on 0, since float32 would round so small a difference away beside a mean of 1.
    """
    centred: Floats = rewards - rewards.mean()
    return centred * min(1, epsilon / (1 - centred.std())) if centred.std() < 1 else centred
