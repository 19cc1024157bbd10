"""Labelled solutions, and scores for their steps."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np

from verifier_rl.configs.checks import check_choice
from verifier_rl.configs.fit import Combine


@dataclass(frozen=True)
class Solution:
    """One attempt at a problem, with whatever labels it has."""

    text: str
    correct: bool | None = None
    steps: tuple[str, ...] = ()
    first_error: int | None = None
    """The index of the first wrong step, or -1 if there is none."""


@dataclass(frozen=True)
class Problem:
    """A task and the attempts at it."""

    task: str
    solutions: tuple[Solution, ...]
    ids: tuple[object, ...] = ()
    """For each solution, the `id` of its row, if its file has that column."""


def split_steps(text: str) -> list[str]:
    """Paragraphs, or lines where there is only one paragraph."""
    steps = re.split(r"\n\s*\n", text.strip())
    return steps if len(steps) > 1 else text.strip().split("\n")


def combine_steps(scores: Sequence[float], how: Combine) -> float:
    """One score in [0, 1] from those of the steps. `mean-log` is the exponential of the mean logarithm."""
    check_choice("way to combine steps", how, get_args(Combine))
    values = np.asarray(scores, float)
    if how == "mean-log":
        return float(np.exp(np.log(values).mean())) if values.all() else 0.0
    return float({"min": values.min(), "product": values.prod(), "mean": values.mean(), "last": values[-1]}[how])
