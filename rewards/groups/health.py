"""Stop a run whose rewards have become meaningless, and take weight from a verifier that misleads."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from verifier_rl.rewards.errors import FatalVerifierError, VerifierError
from verifier_rl.rewards.groups.completions import Completion
from verifier_rl.rewards.groups.judging import Verdict
from verifier_rl.rewards.groups.trust import Trust

_log = logging.getLogger(__name__)
_FAILED_BATCHES = 5
_FIRST_FAILED_BATCHES = 3
_UNREAD_COMPLETIONS = 64


class Health:
    """What one run's batches have shown so far. Every rank counts the same, so all stop together."""

    def __init__(self) -> None:
        self.trust = Trust()
        self._batches = self._failed_batches = self._unread = 0
        self._has_worked = self._has_graded = False

    def observe(self, groups: Sequence[Sequence[Completion]], verdicts: Sequence[Verdict], settles: bool) -> None:
        """Count one batch. `settles` says that the verifier grades what the rules cannot."""
        self._batches += 1
        self._count_failures(verdicts)
        self._count_unread([completion for group in groups for completion in group], settles)
        trusted = self.trust.share >= 0.5
        for group, verdict in zip(groups, verdicts, strict=True):
            if verdict.scores is not None and group[0].is_graded:
                self.trust.add(verdict.preference, verdict.correct, verdict.scores)
        if trusted and self.trust.share < 0.5:
            _log.warning("%s, so the verifier is losing its weight. See verifier/trust.", self.trust.doubt())

    def state(self) -> dict[str, Any]:
        """What a resumed run needs, as JSON."""
        return self.trust.state() | {"has_worked": self._has_worked, "has_graded": self._has_graded}

    def load(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state`."""
        self.trust.load(state)
        self._has_worked, self._has_graded = state.get("has_worked", False), state.get("has_graded", False)

    def _count_failures(self, verdicts: Sequence[Verdict]) -> None:
        """A batch fails when most of its judged groups do."""
        failures = [verdict.failure for verdict in verdicts if verdict.failure]
        worked = sum(verdict.scores is not None for verdict in verdicts)
        for failure in failures:
            if isinstance(failure, FatalVerifierError):
                raise failure
        if failures:
            _log.warning("The verifier failed on %d groups, which get no preference: %s", len(failures), failures[-1])
        self._has_worked |= worked > 0
        if failures or worked:
            self._failed_batches = self._failed_batches + 1 if len(failures) > worked else 0
        limit = _FAILED_BATCHES if self._has_worked else _FIRST_FAILED_BATCHES
        if failures and self._failed_batches >= limit:
            raise VerifierError(f"The verifier failed in {self._failed_batches} batches in a row: {failures[-1]}")

    def _count_unread(self, batch: Sequence[Completion], settles: bool) -> None:
        self._has_graded |= any(completion.answered for completion in batch)
        unread = [x for x in batch if x.answered is False or (x.gold_unreadable and not settles)]
        self._unread += len(unread)
        if self._has_graded or not unread or self._unread < _UNREAD_COMPLETIONS or self._batches < _FAILED_BATCHES:
            return
        if unread[-1].gold_unreadable:
            raise ValueError(
                "No gold answer could be read so far, so nothing is graded. For tasks with no checkable answer, pass "
                "open_ended=True, and reference= for a column to show the verifier. Or pass your own correctness=."
            )
        raise ValueError(
            f"None of {self._unread} whole completions has an answer in \\boxed{{}}, in <answer> tags or after ####. "
            f"Ask for one of those, or pass your own correctness=. The last one ends: {unread[-1].shown[-200:]!r}"
        )
