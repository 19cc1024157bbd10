"""Score finished episodes in the background, in batches, and survive a verifier that sometimes fails."""

import logging
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from verifier_rl.configs.checks import check_int
from verifier_rl.rewards.backends.base import Usage
from verifier_rl.rewards.errors import FatalVerifierError, VerifierError
from verifier_rl.rewards.metrics import auroc, mean_or_none, voc
from verifier_rl.rewards.progress.relabel import Relabelled, relabel, with_curve
from verifier_rl.rewards.rollouts import Rollout
from verifier_rl.rewards.scoring.evidence import Floats
from verifier_rl.wrappers.step_info import Episode, RewardSpec

Results = list[Relabelled | VerifierError]

_log = logging.getLogger(__name__)
_TRIES = 3
_FIRST_FAILURES = 3
"""Failed episodes that stop a run whose verifier has never worked."""
_RECENT = 100
_GRID = np.linspace(0, 1, 32)


@dataclass
class _Job[T]:
    payload: T
    rollout: Rollout
    judge: RewardSpec | None
    """None after unpickling, until the next episode brings one."""


@dataclass(frozen=True)
class _Scored:
    success: bool
    voc: float
    curve: Floats
    """On `_GRID`, from the episode's start to its end."""


class RelabelQueue[T]:
    """Episodes go in with a payload, and come out with their rewards.

    An episode that fails three tries gets the mean curve of recent episodes with its outcome, so that a failure is
    neither a bonus nor a penalty. That waits until the verifier has answered again: in a lasting failure, the episodes
    keep their frames and are scored after a resume.
    """

    def __init__(self, *, repeatable: bool = False, max_pending: int = 64, max_failures: int = 8) -> None:
        check_int("max_pending", max_pending, 1)
        check_int("max_failures", max_failures, 1)
        self.repeatable, self.max_pending, self.max_failures = repeatable, max_pending, max_failures
        self.scored = self.imputed = self.retries = 0
        self._waiting: list[_Job[T]] = []
        self._running: list[_Job[T]] = []
        self._failed: list[_Job[T]] = []
        self._recent: deque[_Scored] = deque(maxlen=_RECENT)
        self._errors: deque[VerifierError | None] = deque(maxlen=2 * max_failures)
        self._judge: RewardSpec | None = None
        self._future: Future[Results] | None = None
        self._pool: ThreadPoolExecutor | None = None

    @property
    def pending(self) -> int:
        return len(self._waiting) + len(self._running) + len(self._failed)

    def put(self, payload: T, episode: Episode) -> None:
        episode.judge.unread, self._judge = 0, episode.judge
        self._waiting.append(_Job(payload, episode.rollout, episode.judge))

    def put_unseen(self, payload: T, steps: int) -> None:
        """An episode whose frames are gone, such as the one that was running at a checkpoint."""
        self._failed.append(_Job(payload, Rollout("", np.zeros(0, np.uint8), env_rewards=np.zeros(steps)), None))

    def take(self, *, wait: bool = False) -> list[tuple[T, Relabelled]]:
        """The episodes that are ready. It waits for the rest if asked to, if repeatable, or if too many queue up."""
        ready: list[tuple[T, Relabelled]] = []
        while self._future or (self._waiting and self._judge):
            if self._future is None:
                self._start()
            assert self._future is not None
            full = len(self._waiting) + len(self._running) > self.max_pending
            if not (wait or self.repeatable or full or self._future.done()):
                break
            ready += self._collect(self._future.result())
        if self._failed and self._judge and self._recent and (wait or not self._errors or not self._errors[-1]):
            ready += self._impute(self._judge) if self.lasting_failure() is None else []
        return ready

    def lasting_failure(self) -> VerifierError | None:
        errors = [error for error in self._errors if error]
        limit = self.max_failures if self._recent else min(self.max_failures, _FIRST_FAILURES)
        fatal = any(isinstance(error, FatalVerifierError) for error in errors)
        return self.failure() if fatal or len(errors) >= limit else None

    def failure(self) -> VerifierError | None:
        """The latest cause, with how often the verifier has failed of late."""
        if not (errors := [error for error in self._errors if error]):
            return None
        error = VerifierError(
            f"The verifier failed on {len(errors)} of the last {len(self._errors)} episodes: {errors[-1]}"
        )
        error.__cause__ = errors[-1]
        return error

    def health(self) -> dict[str, float]:
        """True success beside the verifier's view of the same recent episodes, and the queue's counts."""
        successes, finals = [x.success for x in self._recent], [x.curve[-1] for x in self._recent]
        usage = getattr(self._judge and self._judge.verifier, "usage", None)
        values = {
            "letter_mass": usage.letter_mass if isinstance(usage, Usage) else None,
            "success": mean_or_none(successes),
            "final_score": mean_or_none(finals),
            "auroc": auroc(finals, successes),
            "voc": mean_or_none([x.voc for x in self._recent if x.success]),
            "curve_range": mean_or_none([np.ptp(x.curve) for x in self._recent]),
            **{name: getattr(self, name) for name in ("scored", "imputed", "retries", "pending")},
        }
        return {name: value for name, value in values.items() if value is not None}

    def _start(self) -> None:
        assert self._judge is not None
        judges = [job.judge or self._judge for job in self._waiting]
        judge = judges[0]
        mine = [other.verifier is judge.verifier and other.shaping == judge.shaping for other in judges]
        self._running = [job for job, same in zip(self._waiting, mine, strict=True) if same]
        self._waiting = [job for job, same in zip(self._waiting, mine, strict=True) if not same]
        self._pool = self._pool or ThreadPoolExecutor(1, "verifier")
        self._future = self._pool.submit(self._score, [job.rollout for job in self._running], judge)

    def _score(self, rollouts: list[Rollout], judge: RewardSpec) -> Results:
        results = relabel(rollouts, judge.verifier, judge.shaping)
        for _ in range(_TRIES - 1):
            again = [index for index, result in enumerate(results) if isinstance(result, VerifierError)]
            self.retries += len(again)
            retried = relabel([rollouts[index] for index in again], judge.verifier, judge.shaping)
            for index, result in zip(again, retried, strict=True):
                results[index] = result
        return results

    def _collect(self, results: Results) -> list[tuple[T, Relabelled]]:
        jobs, self._running, self._future = self._running, [], None
        ready = []
        for job, result in zip(jobs, results, strict=True):
            if isinstance(result, VerifierError):
                _log.warning("The verifier failed on an episode: %s", result)
                self._errors.append(result)
                self._failed.append(job)
                continue
            ready.append((job.payload, result))
            if result.curve is not None:
                curve = np.interp(_GRID * job.rollout.steps[-1], job.rollout.steps, result.curve)
                self._recent.append(_Scored(bool(job.rollout.success), voc(result.curve), curve))
                self._errors.append(None)
                self.scored += 1
        return ready

    def _impute(self, latest: RewardSpec) -> list[tuple[T, Relabelled]]:
        ready = []
        for job in self._failed:
            alike = [x for x in self._recent if x.success == bool(job.rollout.success)] or self._recent
            states = len(job.rollout.env_rewards) + 1
            curve = np.interp(np.linspace(0, 1, states), _GRID, np.mean([x.curve for x in alike], axis=0))
            rollout = replace(job.rollout, steps=range(states))
            ready.append((job.payload, with_curve(rollout, curve, (job.judge or latest).shaping)))
        self.imputed += len(ready)
        self._failed = []
        return ready

    def __getstate__(self) -> dict[str, Any]:
        """Pending episodes keep their frames, and drop the verifier and the thread."""
        jobs = [replace(job, judge=None) for job in [*self._failed, *self._running, *self._waiting]]
        return vars(self) | {
            "_waiting": [job for job in jobs if len(job.rollout.frames)],
            "_failed": [job for job in jobs if not len(job.rollout.frames)],
            "_running": [],
            "_errors": deque(maxlen=self._errors.maxlen),
            **dict.fromkeys(("_judge", "_future", "_pool")),
        }
