"""The reward for a group of completions, in no trainer's terms."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from verifier_rl.configs.group_reward import GroupRewardConfig
from verifier_rl.rewards.groups.completions import Completion, Correctness, Generation, check_completions
from verifier_rl.rewards.groups.health import Health
from verifier_rl.rewards.groups.judging import Verdict, judge_groups
from verifier_rl.rewards.groups.metrics import correctness_metrics, format_metrics, preference_metrics, usage_metrics
from verifier_rl.rewards.groups.preference import undo_scaling
from verifier_rl.rewards.groups.transcripts import Chat
from verifier_rl.rewards.metrics import mean_or_none
from verifier_rl.rewards.protocols import RankingVerifier
from verifier_rl.rewards.scoring.evidence import Floats


@dataclass(frozen=True)
class GroupReward:
    """A reward for each completion, and figures to log."""

    rewards: list[float]
    metrics: dict[str, float]


def group_reward(
    task: Chat,
    completions: Sequence[Chat],
    verifier: RankingVerifier,
    gold: object = None,
    config: GroupRewardConfig = GroupRewardConfig(),
    *,
    correctness: Correctness | None = None,
    health: Health | None = None,
) -> GroupReward:
    """Correctness + format + weight × the verifier's preference, for all the completions of one task.

    Args:
        task: Text or chat messages.
        completions: Two or more, each text or chat messages.
        verifier: Any object whose `rank(task, candidates)` has `.scores`.
        gold: The right answer, as `check_answer` takes it. It may be None only if `config.open_ended`.
        config: The weights. Set its `advantage_epsilon` if your trainer divides by each group's deviation.
        correctness: Your own `f(response, gold)`, in place of `check_answer`.
        health: One `Health()` for all the calls of a run. With it, a few failures of the verifier only cost their
            groups the preference, and a verifier that misleads loses its weight. Without it, a failure is raised.

    Example:
        ```python
        result = group_reward("What is 6 × 7?", [r"\\boxed{42}", r"\\boxed{48}"], verifier, gold=42)
        print(result.rewards, result.metrics["correctness"])
        ```
    """
    if isinstance(completions, str) or len(completions) < 2:
        raise ValueError("A group needs two or more completions of one task: a preference compares them")
    if gold is None and correctness is None and not config.open_ended:
        raise ValueError("Pass the gold answer, or say that there is none: GroupRewardConfig(open_ended=True)")
    count = len(completions)
    columns = {"prompts": [task] * count, "completions": completions, config.gold or "gold": [gold] * count}
    groups = [check_completions(Generation(), config, correctness, columns)]
    judged = judge_groups(groups, verifier, config)
    [verdict] = verdicts = judged.verdicts
    if health is None and verdict.failure:
        raise verdict.failure
    health = health or Health()
    health.observe(groups, verdicts, config.settle_unknown)
    terms = reward_terms(groups, verdicts, config, health.trust.share)
    [rewards] = for_blind_trainer(sum(terms.values(), np.zeros((1, count))), verdicts, config)
    metrics = correctness_metrics(verdicts) | format_metrics(groups) | preference_metrics(terms, groups, verdicts)
    metrics |= usage_metrics([judged]) | {"trust": health.trust.share}
    return GroupReward(rewards.tolist(), {name: float(value) for name, value in metrics.items() if value is not None})


async def group_reward_async(*arguments: Any, **keywords: Any) -> GroupReward:
    """`group_reward` on another thread, so that several groups' requests to a server overlap."""
    return await asyncio.to_thread(group_reward, *arguments, **keywords)


def reward_terms(
    groups: Sequence[Sequence[Completion]], verdicts: Sequence[Verdict], config: GroupRewardConfig, trust: float
) -> dict[str, Floats]:
    """Each part of the reward, as [groups, size]."""
    well_formed = np.array([[completion.well_formed for completion in group] for group in groups])
    return {
        "correctness": np.array([_fill_unknown(verdict.correct) for verdict in verdicts]),
        "format": config.format_weight * (well_formed - 1.0),
        "preference": trust * config.weight * np.array([verdict.preference for verdict in verdicts]),
    }


def for_blind_trainer(rewards: Floats, verdicts: Sequence[Verdict], config: GroupRewardConfig) -> Floats:
    """With `advantage_epsilon`, groups of equally correct answers are shrunk against the trainer's scaling."""
    if (epsilon := config.advantage_epsilon) is None:
        return rewards
    pairs = zip(rewards, verdicts, strict=True)
    return np.array([undo_scaling(row, epsilon) if verdict.all_equally_correct else row for row, verdict in pairs])


def _fill_unknown(correct: Floats) -> Floats:
    """An unknown outcome gets the group's mean, which is no advantage and no disadvantage."""
    unknown = np.isnan(correct)
    return np.where(unknown, mean_or_none(correct[~unknown]) or 0.0, correct)
