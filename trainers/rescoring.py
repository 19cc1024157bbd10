"""Keep a buffer's rewards up to date with a fitted verifier that learns from the run."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from verifier_rl.configs.shaping import REFIT_INTERVAL, ShapingConfig
from verifier_rl.rewards.errors import VerifierError
from verifier_rl.rewards.progress.framewise import framewise_backend
from verifier_rl.rewards.progress.relabel import Relabelled, relabel, with_curve
from verifier_rl.rewards.progress.shaping import bounded
from verifier_rl.rewards.protocols import ProgressVerifier, attempt
from verifier_rl.rewards.rollouts import Rollout
from verifier_rl.rewards.scoring.evidence import Floats
from verifier_rl.rewards.verifier import Verifier

if TYPE_CHECKING:
    from verifier_rl.rewards.backends.fitted.backend import FittedBackend
    from verifier_rl.rewards.backends.fitted.refit import CompactRollout, Refit

_INTERVAL_SHARE = 0.02
"""A refit rescores every stored episode, so this share of them must be new. The cost per episode is then constant."""


@dataclass(frozen=True, eq=False)
class _Source:
    """All that an episode's rewards can be computed again from. The rollout has no frames."""

    refit: Refit
    compact: CompactRollout
    rollout: Rollout
    shaping: ShapingConfig

    def scored(self) -> Rescorable:
        curve = self.refit.curve(self.compact)
        rollout, shaping = self.rollout, self.shaping
        shaped = with_curve(rollout, bounded(curve, shaping, rollout.terminated and rollout.success is False), shaping)
        return Rescorable(shaped.env_rewards, shaped.bonus, curve.clip(0, 1), self)


@dataclass(frozen=True, eq=False)
class Rescorable(Relabelled):
    """Rewards from a verifier that can be refitted."""

    source: _Source


class Rescorer[Place]:
    """Refits each fitted verifier that it meets, and remembers which place in the buffer each episode has.

    Attributes:
        refits: How often the heads have been solved again.
    """

    def __init__(self) -> None:
        self.refits = 0
        self._by_checksum: dict[str, Refit] = {}
        self._stored: deque[tuple[Place, _Source]] = deque()
        self._new = 0

    def relabel(
        self, rollouts: Sequence[Rollout], verifier: ProgressVerifier, shaping: ShapingConfig
    ) -> list[Relabelled | VerifierError]:
        """Like the function `relabel`, with the current head where the verifier can be refitted."""
        if (backend := framewise_backend(verifier)) is None:
            return relabel(rollouts, verifier, shaping)
        refit, image_size = self._refit_of(backend), cast(Verifier, verifier).config.image_size

        def score(rollout: Rollout) -> Relabelled:
            compact = refit.read(rollout, backend, image_size)
            return _Source(refit, compact, replace(rollout, frames=np.zeros(0, np.uint8)), shaping).scored()

        return [attempt(partial(score, rollout)) for rollout in rollouts]

    def add(self, place: Place, relabelled: Rescorable) -> Floats:
        """Learn from an episode that is being stored, and return its bonus under the current head."""
        source = relabelled.source
        source.refit.add(source.compact)
        self._stored.append((place, source))
        self._new += 1
        return source.scored().bonus

    def forget(self, place: Place) -> None:
        """The oldest episode has left the buffer. What was learned from it stays."""
        if self._stored and self._stored[0][0] == place:
            self._stored.popleft()

    def rescore_if_due(self) -> Iterator[tuple[Place, Floats]]:
        """If enough episodes are new, solve the heads again and give every stored episode's bonus."""
        if self._new < max(REFIT_INTERVAL, _INTERVAL_SHARE * len(self._stored)):
            return
        for refit in list(self._by_checksum.values()):
            refit.solve()
        for place, source in self._stored:
            yield place, source.scored().bonus
        self._new, self.refits = 0, self.refits + 1

    def has_refitted(self, verifier: ProgressVerifier) -> bool:
        """Whether there is a refit of this verifier to save."""
        backend = framewise_backend(verifier)
        return bool(self.refits and backend and backend.identity["read_out"] in self._by_checksum)

    def save(self, verifier: ProgressVerifier, folder: Path) -> None:
        """Write the verifier with its current heads."""
        if not self.has_refitted(verifier):
            raise ValueError(f"{verifier!r} has not been refitted. That takes a fitted verifier, and a few episodes.")
        self._refit_of(cast("FittedBackend", framewise_backend(verifier))).save(folder)

    def _refit_of(self, backend: FittedBackend) -> Refit:
        from verifier_rl.rewards.backends.fitted.refit import Refit

        checksum = str(backend.identity["read_out"])
        if checksum not in self._by_checksum:
            self._by_checksum[checksum] = Refit(backend.fitted)
        return self._by_checksum[checksum]
