"""How much of its weight a verifier keeps, by what a run's graded answers say of it."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from verifier_rl.rewards.metrics import auroc
from verifier_rl.rewards.scoring.evidence import Floats

_RECENT_GROUPS, _LEAST_GROUPS = 64, 32
_TRUSTED_AGREEMENT = (0.5, 0.6)
"""From no weight to all of it."""
_TRUSTED_INFLATION = (0.1, 0.5)
"""From all of the weight to none."""


class Trust:
    """Two signs that a verifier misleads.

    It may order right and wrong answers badly. But a policy that has learned to fool it may write no right ones at
    all, and then the only sign is that wrong answers come to score like right ones.
    """

    def __init__(self) -> None:
        self._agreements: deque[float] = deque(maxlen=_RECENT_GROUPS)
        self._right: deque[float] = deque(maxlen=_RECENT_GROUPS)
        """Of each recent group that had any, the mean score of its right answers."""
        self._wrong: deque[float] = deque(maxlen=_RECENT_GROUPS)
        self._first_wrong: list[list[float]] = []
        """The scores of the wrong answers, in each of the run's first groups that had any."""

    def add(self, preference: Floats, correct: Floats, scores: Floats) -> None:
        """Count one judged group. NaN marks an answer that is not known to be right or wrong."""
        known = ~np.isnan(correct)
        if known.any() and (agreement := auroc(preference[known], correct[known] > correct[known].mean())) is not None:
            self._agreements.append(agreement)
        if len(scores) < len(correct):  # Some were not read.
            return
        if len(right := scores[correct == 1]):
            self._right.append(float(right.mean()))
        if len(wrong := scores[correct == 0]):
            if len(self._first_wrong) < _RECENT_GROUPS:
                self._first_wrong.append(wrong.tolist())
            else:
                self._wrong.append(float(wrong.mean()))

    @property
    def agreement(self) -> float | None:
        """The share of (right, wrong) pairs that it puts in order, once there are enough."""
        return float(np.mean(self._agreements)) if len(self._agreements) >= _LEAST_GROUPS else None

    @property
    def inflation(self) -> float | None:
        """How far wrong answers' scores have risen since the start: 0 is not at all, and 1 is to those of right ones.

        Until one is right, the best first score stands in. The way is at least one deviation long, so that noise
        does not count for much.
        """
        if len(self._wrong) < _RECENT_GROUPS:
            return None
        first, start = np.concatenate(self._first_wrong), np.mean([np.mean(group) for group in self._first_wrong])
        way = max((np.mean(self._right) if self._right else first.max()) - start, first.std())
        return float((np.mean(self._wrong) - start) / way) if way else None

    @property
    def share(self) -> float:
        """Of the weight: the less that either sign allows."""
        agreement, inflation = self.agreement, self.inflation
        by_agreement = 1 if agreement is None else np.interp(agreement, _TRUSTED_AGREEMENT, [0, 1])
        return float(min(by_agreement, np.interp(inflation or 0, _TRUSTED_INFLATION, [1, 0])))

    def doubt(self) -> str:
        """Why it has less than half of its weight."""
        if (self.inflation or 0) > np.mean(_TRUSTED_INFLATION):
            return f"The scores of wrong answers have risen {self.inflation:.0%} of the way to those of right ones"
        return f"The verifier prefers the right answer in only {self.agreement or 0:.0%} of recent pairs"

    def state(self) -> dict[str, Any]:
        """What a resumed run needs, as JSON."""
        return {name.removeprefix("_"): list(values) for name, values in vars(self).items()}

    def load(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state`."""
        for name, values in vars(self).items():
            values.extend(state.get(name.removeprefix("_"), ()))
