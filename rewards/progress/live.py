"""Shape each step's reward as it happens, for several envs in one batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from verifier_rl.configs.checks import check_int
from verifier_rl.configs.shaping import REFIT_INTERVAL, ShapingConfig
from verifier_rl.rewards.errors import FatalVerifierError, VerifierError, unwrap
from verifier_rl.rewards.progress.framewise import framewise_backend
from verifier_rl.rewards.progress.outcomes import Outcome
from verifier_rl.rewards.progress.relabel import progress_curves
from verifier_rl.rewards.progress.shaping import bounded, evenly_spaced, shaping_bonus
from verifier_rl.rewards.protocols import ProgressVerifier, attempt
from verifier_rl.rewards.rollouts import Rollout
from verifier_rl.rewards.scoring.evidence import Frame
from verifier_rl.rewards.verifier import Verifier

if TYPE_CHECKING:
    from verifier_rl.rewards.backends.fitted.refit import CompactRollout, Refit

_TRIES = 3


class Step(NamedTuple):
    """What one env's step gave. Without a `frame`, progress counts as unchanged."""

    frame: Frame | None
    reward: float
    flag: bool | None
    terminated: bool
    truncated: bool


@dataclass
class _Episode:
    task: str
    first_frame: Frame
    outcome: Outcome = field(default_factory=Outcome)
    progress: float = 0.0
    lowest: float = 1.0
    compact: dict[int, CompactRollout] = field(default_factory=dict)
    """For a refit: each scored frame, by its step."""


class LiveProgress:
    """Follows each env's running episode, and gives what each step adds to the env's reward.

    A fitted verifier is shown the newest frame. Any other is shown the episode's first frame too.

    Attributes:
        shaping: How progress becomes reward.
        refit: A fitted verifier's heads, as these envs' episodes have corrected them.
    """

    def __init__(self, verifier: ProgressVerifier, shaping: ShapingConfig, every: int, refit: bool) -> None:
        if shaping.form == "paper":
            raise ValueError('The form "paper" rewards only successes, which are known too late. Use ProgressReward.')
        check_int("every", every, 1)
        self.shaping, self._verifier, self._every = shaping, verifier, every
        self._backend = framewise_backend(verifier)
        self.refit: Refit | None = None
        if refit and self._backend is not None:
            from verifier_rl.rewards.backends.fitted import refit as refitting

            self.refit = refitting.Refit(self._backend.fitted)
        self._episodes: dict[int, _Episode] = {}
        self._finished = 0

    def is_running(self, env: int) -> bool:
        """Whether the env's episode has begun, and has not ended."""
        return env in self._episodes

    def wants_frame(self, env: int) -> bool:
        """Whether the step that the env has just taken is one of those that are scored."""
        return (len(self._episodes[env].outcome.rewards) + 1) % self._every == 0

    def begin(self, starts: Mapping[int, tuple[str, Frame]]) -> None:
        """Begin an episode in each of these envs, given its task and its first frame."""
        episodes = {env: _Episode(task, frame) for env, (task, frame) in starts.items()}
        self._score([(episode, episode.first_frame) for episode in episodes.values()])
        self._episodes |= episodes

    def step(self, steps: Mapping[int, Step]) -> dict[int, tuple[float, bool | None]]:
        """For each env: the bonus, and the outcome if its episode has ended. Raises if the verifier keeps failing."""
        before = {env: self._episodes[env].progress for env in steps}
        for env, step in steps.items():
            self._episodes[env].outcome.add(step.reward, step.flag)
        self._score([(self._episodes[env], step.frame) for env, step in steps.items() if step.frame is not None])
        results = {}
        for env, step in steps.items():
            episode, over = self._episodes[env], step.terminated or step.truncated
            success = episode.outcome.success(step.terminated) if over else None
            curve = np.array([episode.lowest, before[env], episode.progress])
            if self.refit is not None:
                curve = bounded(curve, self.shaping, step.terminated and success is False)
            results[env] = float(shaping_bonus(curve[1:], self.shaping, step.terminated, success)[0]), success
            if over:
                self._learn_from(self._episodes.pop(env), success)
        return results

    def _score(self, frames: Sequence[tuple[_Episode, Frame]]) -> None:
        for tries_left in reversed(range(_TRIES)):
            error = attempt(partial(self._try_to_score, frames))
            if not isinstance(error, VerifierError):
                return
            if not tries_left or isinstance(error, FatalVerifierError):
                raise error

    def _try_to_score(self, frames: Sequence[tuple[_Episode, Frame]]) -> None:
        if self.refit is None or self._backend is None:
            shown = [[frame] if self._backend else [episode.first_frame, frame] for episode, frame in frames]
            rollouts = [Rollout(episode.task, np.stack(x)) for (episode, _), x in zip(frames, shown, strict=True)]
            for (episode, _), curve in zip(frames, progress_curves(rollouts, self._verifier), strict=True):
                episode.progress = unwrap(curve)[-1]
            return
        size = cast(Verifier, self._verifier).config.image_size
        for task in dict.fromkeys(episode.task for episode, _ in frames):
            episodes, pictures = zip(*(pair for pair in frames if pair[0].task == task), strict=True)
            batch = self.refit.read(Rollout(task, np.stack(pictures)), self._backend, size)
            for episode, compact, progress in zip(episodes, batch.split(), self.refit.curve(batch), strict=True):
                episode.compact[len(episode.outcome.rewards)] = compact
                episode.progress, episode.lowest = progress, min(episode.lowest, progress)

    def _learn_from(self, episode: _Episode, success: bool | None) -> None:
        if self.refit is None or success is None:
            return
        from verifier_rl.rewards.backends.fitted.refit import CompactRollout

        scored, outcome = list(episode.compact), episode.outcome
        steps = [scored[index] for index in evenly_spaced(len(scored), self.shaping.frames)]
        labels = np.interp(steps, [0, outcome.goal_step or len(outcome.rewards)], [0, success])
        self.refit.add(CompactRollout.joined([episode.compact[step] for step in steps], labels))
        self._finished += 1
        if self._finished % REFIT_INTERVAL == 0:
            self.refit.solve()
