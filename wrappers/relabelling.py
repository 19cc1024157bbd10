"""Score finished episodes in the background, in batches, and survive a verifier that sometimes fails."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from concurrent.futures import wait as wait_for
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from verifier_rl.configs.checks import check_int
from verifier_rl.configs.shaping import ShapingConfig
from verifier_rl.rewards.backends.base import Usage
from verifier_rl.rewards.background import DaemonExecutor
from verifier_rl.rewards.errors import FatalVerifierError, VerifierError
from verifier_rl.rewards.metrics import mean_or_none, voc
from verifier_rl.rewards.progress.health import confusion, final_scores
from verifier_rl.rewards.progress.relabel import Relabelled, relabel, with_curve
from verifier_rl.rewards.protocols import ProgressVerifier
from verifier_rl.rewards.rollouts import Rollout
from verifier_rl.rewards.scoring.evidence import Floats
from verifier_rl.wrappers.reward_spec import RewardSpec
from verifier_rl.wrappers.step_info import Episode

type Results = list[Relabelled | VerifierError]

_log = logging.getLogger(__name__)
_TRIES = 3
_SECOND_CHANCES = 2
"""Further rounds of tries for a failed episode, each just after the verifier has answered on another."""
_FIRST_FAILURES = 3
"""Failed episodes that stop a run whose verifier has never worked."""
_RECENT = 100
_POLL_SECONDS = 0.5
_CHECK_INTERVAL = 50
"""Scored episodes between two looks at whether failures score like successes."""


# Saved buffers name these two classes, and those of format 1 lack the fields that have defaults.
@dataclass
class _Job[T]:
    payload: T
    rollout: Rollout
    spec: RewardSpec | None = None
    """None in a saved queue, until `adopt`."""
    env: int = 0
    has_failed: bool = False
    second_chances: int = 0


@dataclass(frozen=True)
class _Scored:
    success: bool | None
    curve: Floats
    steps: Sequence[int] = range(32)

    @cached_property
    def voc(self) -> float:
        return voc(self.curve)

    def stretched(self, states: int) -> Floats:
        return np.interp(np.linspace(0, self.steps[-1], states), self.steps, self.curve)


class RelabelQueue[T]:
    """Episodes go in with a payload, and come out with their rewards.

    An episode that the verifier fails on keeps its frames, and is scored once the verifier answers again. Only one that
    keeps failing while others are scored, or whose frames are gone, is imputed: it gets the mean curve of recent
    episodes with its outcome, which is neither a bonus nor a penalty.

    Args:
        repeatable: Wait for each episode's score, so that results always come in the same order.
        max_pending: With more episodes waiting than this, `take` waits for the verifier.
        max_failures: `take` raises once this many of twice as many recent episodes have failed.

    Example:
        ```python
        queue.put(transitions, info["verifier_rl"].episode)
        for transitions, relabelled in queue.take():
            store(transitions, relabelled.rewards)
        ```
    """

    def __init__(self, *, repeatable: bool = False, max_pending: int = 64, max_failures: int = 8) -> None:
        check_int("max_pending", max_pending, 1)
        check_int("max_failures", max_failures, 1)
        self.repeatable, self.max_pending, self.max_failures = repeatable, max_pending, max_failures
        self.gamma: float | None = None
        """The trainer's discount, which replaces the wrapper's."""
        self.relabel: Callable[[Sequence[Rollout], ProgressVerifier, ShapingConfig], Results] = relabel
        """What the background thread calls on each batch."""
        self.deadline = math.inf
        """The `time.monotonic()` after which nothing waits for the verifier. A signal's handler may set it."""
        self.scored = self.imputed = self.retries = 0
        self.last_error: VerifierError | None = None
        self._waiting: list[_Job[T]] = []
        self._running: list[_Job[T]] = []
        self._failed: list[_Job[T]] = []
        self._recent: deque[_Scored] = deque(maxlen=_RECENT)
        self._successes: deque[bool] = deque(maxlen=_RECENT)
        self._first_tries: deque[bool] = deque(maxlen=2 * max_failures)
        """For each recent episode, whether its first round of tries worked."""
        self._confused = False
        self._stop: BaseException | None = None
        self._specs: Sequence[RewardSpec] = ()
        self._future: Future[Results] | None = None
        self._pool: DaemonExecutor | None = None

    @property
    def pending(self) -> int:
        """Episodes that went in and have not come out."""
        return len(self._waiting) + len(self._running) + len(self._failed)

    @property
    def hurried(self) -> bool:
        """Whether the deadline has passed."""
        return time.monotonic() > self.deadline

    def adopt(self, specs: Sequence[RewardSpec]) -> None:
        """Take each env's verifier and shaping, for the episodes that came without: those of a saved queue."""
        self._specs = specs

    def put(self, payload: T, episode: Episode, env: int = 0) -> None:
        """Add a finished episode of the env with this index."""
        self._specs = self._specs or [episode.spec]
        self._successes.append(bool(episode.rollout.success))
        self._waiting.append(_Job(payload, episode.rollout, episode.spec, env))

    def put_unseen(self, payload: T, steps: int, env: int = 0) -> None:
        """Add an episode whose frames are gone, such as the one that was running at a checkpoint."""
        self._failed.append(_Job(payload, Rollout("", np.zeros(0, np.uint8), env_rewards=np.zeros(steps)), env=env))

    def take(self, *, wait: bool = False) -> list[tuple[T, Relabelled]]:
        """The episodes that are ready, or with `wait` all that can be scored. A lasting failure is raised once."""
        ready = self.collect(wait=wait)
        if not ready:
            self.raise_if_stopped()
        return ready

    def collect(self, *, wait: bool = False) -> list[tuple[T, Relabelled]]:
        """Like `take`, but a lasting failure only pauses the queue, until `raise_if_stopped` is called."""
        ready: list[tuple[T, Relabelled]] = []
        while self._future or (self._waiting and self._specs and not self._stop):
            future = self._future or self._start()
            backlog = len(self._waiting) + len(self._running)
            if not (wait or self.repeatable or backlog > self.max_pending or future.done()):
                break
            while not (future.done() or self.hurried):
                wait_for([future], _POLL_SECONDS)
            if not future.done():
                break
            ready += self._finish(future)
        if wait and self._failed and self._recent and self._specs:
            ready += self._impute_hopeless(verifier_works=False)
        return ready

    def raise_if_stopped(self) -> None:
        """Raise a lasting failure, or a bug in the verifier. The queue then goes on, and has lost nothing."""
        if (error := self._stop) is not None:
            self._stop = None
            self._first_tries.clear()
            raise error

    def retry_failed(self) -> None:
        """Try the failed episodes again, without waiting for a sign that the verifier is back."""
        self._waiting[:0] = [job for job in self._failed if len(job.rollout.frames)]
        self._failed = [job for job in self._failed if not len(job.rollout.frames)]

    def close(self) -> None:
        """End the scoring thread without waiting for it. A batch in flight becomes pending again."""
        if self._pool is not None:
            self._pool.shutdown(wait=False, cancel_futures=True)
        self._waiting[:0] = self._running
        self._running, self._future, self._pool = [], None, None

    def emptied(self) -> RelabelQueue[T]:
        """Close this queue, and return a new one with its settings."""
        self.close()
        queue = RelabelQueue[T](**{name: getattr(self, name) for name in _SETTINGS})
        queue.gamma = self.gamma
        return queue

    def health(self) -> dict[str, float]:
        """True success in recent episodes, the verifier's view of those that it scored, and the queue's counts."""
        usage = getattr(self._specs[0].verifier, "usage", None) if self._specs else None
        values = {
            "letter_mass": usage.letter_mass if isinstance(usage, Usage) else None,
            "success": mean_or_none(list(self._successes)),
            **self._final_scores(),
            "voc": mean_or_none([episode.voc for episode in self._recent if episode.success]),
            "curve_range": mean_or_none([np.ptp(episode.curve) for episode in self._recent]),
            **{name: getattr(self, name) for name in ("scored", "imputed", "retries", "pending")},
        }
        return {name: value for name, value in values.items() if value is not None}

    def _final_scores(self) -> dict[str, float | None]:
        finals = [float(episode.curve[-1]) for episode in self._recent]
        return final_scores(finals, [episode.success for episode in self._recent])

    def _warn_if_newly_confused(self) -> None:
        message = confusion(self._final_scores())
        if message and not self._confused:
            _log.warning(message)
        self._confused = message is not None

    def _spec(self, job: _Job[T]) -> RewardSpec:
        return job.spec or self._specs[job.env % len(self._specs)]

    def _shaping(self, spec: RewardSpec) -> ShapingConfig:
        return spec.shaping if self.gamma is None else replace(spec.shaping, gamma=self.gamma)

    def _start(self) -> Future[Results]:
        """One batch: all waiting episodes that share the first one's verifier and shaping."""
        first = self._spec(self._waiting[0])
        others: list[_Job[T]] = []
        for job in self._waiting:
            spec = self._spec(job)
            alike = spec is first or (spec.verifier is first.verifier and spec.shaping == first.shaping)
            (self._running if alike else others).append(job)
        self._waiting = others
        self._pool = self._pool or DaemonExecutor(1, "verifier")
        rollouts = [job.rollout for job in self._running]
        self._future = self._pool.submit(self._score, rollouts, first.verifier, self._shaping(first))
        return self._future

    def _score(self, rollouts: list[Rollout], verifier: ProgressVerifier, shaping: ShapingConfig) -> Results:
        results = self.relabel(rollouts, verifier, shaping)
        for _ in range(_TRIES - 1):
            again = [index for index, result in enumerate(results) if isinstance(result, VerifierError)]
            if not again or any(isinstance(result, FatalVerifierError) for result in results):
                break
            self.retries += len(again)
            retried = self.relabel([rollouts[index] for index in again], verifier, shaping)
            for index, result in zip(again, retried, strict=True):
                results[index] = result
        return results

    def _finish(self, future: Future[Results]) -> list[tuple[T, Relabelled]]:
        jobs, self._running, self._future = self._running, [], None
        if (bug := future.exception()) is not None:
            self._waiting[:0], self._stop = jobs, bug
            return []
        ready, scored_before = [], self.scored
        for job, result in zip(jobs, future.result(), strict=True):
            if isinstance(result, VerifierError):
                self._count_failure(job, result)
                continue
            ready.append((job.payload, result))
            if result.curve is not None:
                self._recent.append(_Scored(job.rollout.success, result.curve, job.rollout.steps))
                self._first_tries.append(True)
                self.scored += 1
                if self.scored % _CHECK_INTERVAL == 0:
                    self._warn_if_newly_confused()
        if self._failed and self.scored > scored_before and not self._stop:
            ready += self._impute_hopeless(verifier_works=True)
            for job in self._failed:
                job.second_chances += 1
            self.retry_failed()
        return ready

    def _count_failure(self, job: _Job[T], error: VerifierError) -> None:
        _log.warning("The verifier failed on an episode: %s", error)
        if not job.has_failed:
            self._first_tries.append(False)
        job.has_failed, self.last_error = True, error
        self._failed.append(job)
        failures = self._first_tries.count(False)
        limit = self.max_failures if self._recent else min(self.max_failures, _FIRST_FAILURES)
        if failures >= limit or isinstance(error, FatalVerifierError):
            self._stop = VerifierError(
                f"The verifier failed on {failures} of the last {len(self._first_tries)} episodes: {error}"
            )
            self._stop.__cause__ = error

    def _impute_hopeless(self, *, verifier_works: bool) -> list[tuple[T, Relabelled]]:
        jobs, self._failed, ready = self._failed, [], []
        for job in jobs:
            unreadable = verifier_works and job.second_chances >= _SECOND_CHANCES
            if len(job.rollout.frames) and not unreadable:
                self._failed.append(job)
                continue
            alike = [episode for episode in self._recent if bool(episode.success) == bool(job.rollout.success)]
            states = len(job.rollout.env_rewards) + 1
            curve = np.mean([episode.stretched(states) for episode in alike or self._recent], axis=0)
            rollout = replace(job.rollout, steps=range(states))
            ready.append((job.payload, with_curve(rollout, curve, self._shaping(self._spec(job)))))
        self.imputed += len(ready)
        return ready

    def __getstate__(self) -> dict[str, Any]:
        """Pending episodes keep their frames, and drop the verifier and the thread."""
        jobs = [replace(job, spec=None, has_failed=False) for job in [*self._failed, *self._running, *self._waiting]]
        return {name: getattr(self, name) for name in (*_SETTINGS, *_HISTORY)} | {
            "_waiting": [job for job in jobs if len(job.rollout.frames)],
            "_failed": [job for job in jobs if not len(job.rollout.frames)],
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        RelabelQueue.__init__(self, **{name: state[name] for name in _SETTINGS})
        vars(self).update({name: state[name] for name in (*_HISTORY, "_waiting", "_failed") if name in state})


_SETTINGS = ("repeatable", "max_pending", "max_failures")
_HISTORY = ("scored", "imputed", "retries", "_recent", "_successes")
