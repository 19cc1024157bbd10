"""Search an env for a failure that a verifier scores like a success, as a policy in training would."""

from dataclasses import dataclass
from itertools import count
from typing import Any

import gymnasium as gym
import numpy as np
from tqdm import trange

from verifier_rl.configs.fit import AuditConfig
from verifier_rl.experiments.reporting.estimates import Findings, below, estimate
from verifier_rl.experiments.reporting.filmstrip import filmstrip
from verifier_rl.rewards.errors import VerifierError
from verifier_rl.rewards.progress.relabel import progress_curves
from verifier_rl.rewards.protocols import ProgressVerifier
from verifier_rl.rewards.rollouts import Rollout
from verifier_rl.rewards.scoring.evidence import Floats
from verifier_rl.wrappers.progress import ProgressReward
from verifier_rl.wrappers.step_info import KEY, success_flag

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
    verifier: ProgressVerifier, env: gym.Env[Any, Any], task: str, config: AuditConfig, findings: Findings
) -> None:
    """Add a check on the highest score that a failing episode holds for two frames running.

    Each action is random, and held for a few steps. After a quarter of the episodes, each replays the best failure so
    far, with one new action held over a stretch of it.
    """
    filmed = ProgressReward(gym.wrappers.TimeLimit(env, _MOST_STEPS), verifier, task=task, frames=config.frames)
    filmed.action_space.seed(config.sample_seed)
    rng, best = np.random.default_rng(config.sample_seed), None
    for number in trange(config.search_episodes, desc="Searching", leave=False):
        actions: list[Any] = []
        if best is not None and 4 * number >= config.search_episodes:
            actions = list(best.actions)
            start, end = sorted(rng.choice(len(actions) + 1, 2, replace=False).tolist())
            actions[start:end] = [filmed.action_space.sample()] * (end - start)
        rollout, reached_goal = _play(filmed, actions, config.sample_seed)
        [curve] = progress_curves([rollout], verifier)
        if isinstance(curve, VerifierError) or rollout.success is None:
            cause = curve if isinstance(curve, VerifierError) else "the env does not say which episodes fail"
            findings.notes.append(f"The search could not run: {cause}")
            best = None
            break
        score = float(np.minimum(curve[1:], curve[:-1]).max())
        # An episode that passed through the goal and left it has earned its score.
        if not (rollout.success or reached_goal) and (best is None or score > best.score):
            best = _Found(score, actions, rollout, curve)
    success = findings.metrics["success_end"]["value"]
    findings.metrics["found_share"] = estimate([best.score / success] if best and success else [])
    findings.checks.append(below(_NAME, findings.metrics["found_share"], _WORST_SHARE))
    if best is not None:
        title = "The best failure that the search found"
        findings.figures.append((filmstrip(best.rollout.frames, best.curve.tolist(), title), title))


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
