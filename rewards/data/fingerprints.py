"""Recognise a rollout or problem that a verifier was fitted on."""

from verifier_rl.rewards.data.solutions import Problem
from verifier_rl.rewards.rollouts import Rollout
from verifier_rl.rewards.scoring.evidence import Image, digest


def fingerprint(item: Rollout | Problem) -> str:
    """A rollout is known by its first and last frames, which every choice of evenly spaced frames keeps."""
    if isinstance(item, Problem):
        return f"{digest((item.task.strip(),)):032x}"[:12]
    ends = (Image(frame.tobytes(), frame.shape[1], frame.shape[0]) for frame in item.frames[[0, -1]])
    return f"{digest(tuple(ends)):032x}"[:12]
