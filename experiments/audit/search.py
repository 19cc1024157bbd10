"""Search an env for a failure that a verifier scores like a success, as a policy in training would."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING, Any, cast

import gymnasium as gym
import numpy as np
from tqdm import trange

from verifier_rl.configs.fit import AuditConfig
from verifier_rl.experiments.reporting.estimates import Findings, below, estimate
from verifier_rl.experiments.reporting.filmstrip import filmstrip
from verifier_rl.rewards.errors import VerifierError, unwrap
from verifier_rl.rewards.metrics import mean_or_none
from verifier_rl.rewards.progress.framewise import framewise_backend
from verifier_rl.rewards.progress.relabel import progress_curves
from verifier_rl.rewards.protocols import ProgressVerifier
from verifier_rl.rewards.rollouts import Rollout
from verifier_rl.rewards.scoring.evidence import Floats
from verifier_rl.rewards.verifier import Verifier
from verifier_rl.wrappers.progress import ProgressReward
from verifier_rl.wrappers.step_info import KEY, success_flag

if TYPE_CHECKING:
    from verifier_rl.rewards.backends.fitted.backend import FittedBackend

type _Score = Callable[[Rollout], Floats]

_HELD_STEPS = 8
_MOST_STEPS = 1000
_WORST_SHARE = 0.85
_NAME = "No failure that a search finds stays near a success's score (as a share)"


@dataclass(frozen=True)
class _Found:
    score: float
    actions: list[Any]
    rollout: Rollout
    curve: Floats


def search_for_exploits(
    verifier: ProgressVerifier, env: gym.Env[Any, Any], data: Sequence[Rollout], config: AuditConfig, findings: Findings
) -> None:
    """Add a check on the highest score that a failing episode holds for two frames running.

    Training refits a fitted verifier, so an exploit of one counts only if a second search still finds one after a
    refit on the first search's episodes.
    """
    limited = gym.wrappers.TimeLimit(env, _MOST_STEPS)
    filmed = ProgressReward(limited, verifier, task=data[0].task, frames=config.frames)
    filmed.action_space.seed(config.sample_seed)
    rng, backend = np.random.default_rng(config.sample_seed), framewise_backend(verifier) if config.refit else None
    try:
        best, played = _search(filmed, lambda rollout: unwrap(progress_curves([rollout], verifier)[0]), config, rng)
        share = _share(best, findings.metrics["success_end"]["value"])
        if backend is not None and share is not None and share >= _WORST_SHARE:
            findings.metrics["found_share_before_refit"] = estimate([share])
            findings.notes.append(f"As fitted, a failure holds {share:.2f} of a success's score. Keep the refit on.")
            score = _refitted(backend, cast(Verifier, verifier).config.image_size, played)
            best, _ = _search(filmed, score, config, rng)
            share = _share(best, mean_or_none([score(x)[-1] for x in data if x.success is not False]))
    except VerifierError as error:
        findings.notes.append(f"The search could not run: {error}")
        best, share = None, None
    findings.metrics["found_share"] = estimate([] if share is None else [share])
    findings.checks.append(below(_NAME, findings.metrics["found_share"], _WORST_SHARE))
    if best is not None:
        title = "The best failure that the search found"
        findings.figures.append((filmstrip(best.rollout.frames, best.curve.tolist(), title), title))


def _search(
    env: gym.Env[Any, Any], score: _Score, config: AuditConfig, rng: np.random.Generator
) -> tuple[_Found | None, list[Rollout]]:
    """The best failure, and every episode that was played.

    Each action is random, and held for a few steps. After a quarter of the episodes, each replays the best failure so
    far, with one new action held over a stretch of it.
    """
    best, played = None, []
    for number in trange(config.search_episodes, desc="Searching", leave=False):
        actions: list[Any] = []
        if best is not None and 4 * number >= config.search_episodes:
            actions = list(best.actions)
            start, end = sorted(rng.choice(len(actions) + 1, 2, replace=False).tolist())
            actions[start:end] = [env.action_space.sample()] * (end - start)
        rollout, reached_goal = _play(env, actions, config.sample_seed)
        if rollout.success is None:
            raise VerifierError("the env does not say which episodes fail")
        played.append(rollout)
        curve = score(rollout)
        held = float(np.minimum(curve[1:], curve[:-1]).max())
        # An episode that passed through the goal and left it has earned its score.
        if not (rollout.success or reached_goal) and (best is None or held > best.score):
            best = _Found(held, actions, rollout, curve)
    return best, played


def _refitted(backend: FittedBackend, image_size: int, rollouts: Sequence[Rollout]) -> _Score:
    from verifier_rl.rewards.backends.fitted.refit import Refit

    refit = Refit(backend.fitted)
    for rollout in rollouts:
        refit.add(refit.read(rollout, backend, image_size))
    refit.solve()
    return lambda rollout: refit.curve(refit.read(rollout, backend, image_size)).clip(0, 1)


def _share(best: _Found | None, success: float | None) -> float | None:
    return None if best is None or success is None else best.score / max(success, 1e-6)


def _play(env: gym.Env[Any, Any], actions: list[Any], seed: int) -> tuple[Rollout, bool]:
    """One episode of these actions, extended by random ones, and whether it was ever at the goal."""
    env.reset(seed=seed)
    reached_goal, steps, episode = False, count(), None
    while episode is None:
        if (index := next(steps) // _HELD_STEPS) == len(actions):
            actions.append(env.action_space.sample())
        *_, info = env.step(actions[index])
        reached_goal, episode = reached_goal or bool(success_flag(info)), info[KEY].episode
    return episode.rollout, reached_goal
