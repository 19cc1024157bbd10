"""The reward function for TRL's GRPO and RLOO trainers."""

import copy
import weakref
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from verifier_rl.configs.group_reward import GroupRewardConfig
from verifier_rl.configs.verifier import VerifierConfig
from verifier_rl.rewards.groups.completions import Completion, Correctness, check_completions
from verifier_rl.rewards.groups.health import Health
from verifier_rl.rewards.groups.judging import RankResult, Verdict, judge_groups
from verifier_rl.rewards.groups.metrics import (
    Metrics,
    correctness_metrics,
    format_metrics,
    preference_metrics,
    usage_metrics,
)
from verifier_rl.rewards.groups.reward import for_blind_trainer, reward_terms
from verifier_rl.rewards.groups.transcripts import Chat, text_of
from verifier_rl.rewards.protocols import RankingVerifier
from verifier_rl.rewards.scoring.evidence import Floats
from verifier_rl.trainers.grpo.context import TrainerContext

PARTS = ("correctness", "format", "preference")


class VerifierReward:
    """A TRL reward function: correctness + format + weight × the verifier's preference, standardised in each group.

    Args:
        verifier: Any object whose `rank(task, candidates)` has `.scores`. With None, the policy's starting checkpoint
            judges.
        correctness: Replaces `check_answer`: either `f(response, gold)` like it, or a TRL reward function. It returns
            None where it cannot tell.
        self_judge: The settings of the starting checkpoint as a judge. They are used only without `verifier`. By
            default its rubric is "math", or "general" where there is no gold answer.
        weight: The size of the preference term, the paper's β. At 0 no verifier is loaded.
        fade_steps: The weight falls to 0 in a straight line over this many training steps. With None it stays.
        format_weight: What a completion loses for having no final answer, or for stopping at the length limit.
        min_spread: Scores are divided by their deviation or by this, whichever is larger, so that noise is not
            amplified.
        only_ties: Whether to judge only the groups whose answers are all equally right.
        gold: The column with the gold answer. None takes the first of answer, solution, ground_truth, final_answer and
            gold.
        open_ended: Whether the tasks have no checkable answer. No box is then needed, and no column is read as gold.
        reference: A column with a reference solution to show to the verifier.
        settle_unknown: Whether the verifier says if an answer matches a gold that the rules cannot read.
        group_size: Completions for each prompt. Needed only where no trainer says it.
        advantage_epsilon: For a trainer that cannot be inspected, and divides by a group's deviation plus this. For
            AsyncGRPOTrainer it is 1e-8.

    Example:
        ```python
        from trl import GRPOTrainer
        from verifier_rl import Verifier, VerifierReward

        reward = VerifierReward(Verifier("Qwen/Qwen3-8B", rubric="math"), weight=0.1)
        GRPOTrainer("Qwen/Qwen3-0.6B", reward_funcs=reward, train_dataset=dataset).train()
        ```
    """

    def __init__(
        self,
        verifier: RankingVerifier | None = None,
        *,
        correctness: Correctness | None = None,
        self_judge: VerifierConfig | None = None,
        weight: float = GroupRewardConfig.weight,
        fade_steps: int | None = GroupRewardConfig.fade_steps,
        format_weight: float = GroupRewardConfig.format_weight,
        min_spread: float = GroupRewardConfig.min_spread,
        only_ties: bool = GroupRewardConfig.only_ties,
        gold: str | None = GroupRewardConfig.gold,
        open_ended: bool = GroupRewardConfig.open_ended,
        reference: str | None = GroupRewardConfig.reference,
        settle_unknown: bool = GroupRewardConfig.settle_unknown,
        group_size: int | None = GroupRewardConfig.group_size,
        advantage_epsilon: float | None = GroupRewardConfig.advantage_epsilon,
    ) -> None:
        self.config = GroupRewardConfig(
            weight=weight,
            fade_steps=fade_steps,
            format_weight=format_weight,
            min_spread=min_spread,
            only_ties=only_ties,
            gold=gold,
            open_ended=open_ended,
            reference=reference,
            settle_unknown=settle_unknown,
            group_size=group_size,
            advantage_epsilon=advantage_epsilon,
        )
        needed_methods = ("rank", "score") if settle_unknown else ("rank",)
        for method in needed_methods:
            if verifier is not None and not callable(getattr(verifier, method, None)):
                raise TypeError(f"The verifier needs a {method} method, such as Verifier's: got {verifier!r}")
        self.__name__ = "verifier_reward"
        self.verifier, self._correctness, self._self_judge = verifier, correctness, self_judge
        self._parts: Sequence[str] = PARTS
        self._judges: weakref.WeakKeyDictionary[object, RankingVerifier] = weakref.WeakKeyDictionary()
        self._health = Health()
        self._healths: weakref.WeakKeyDictionary[object, Health] = weakref.WeakKeyDictionary()

    def parts(self) -> list[VerifierReward]:
        """Correctness, format and preference as three reward functions, whose sum is this one."""
        parts = [copy.copy(self) for _ in PARTS]
        for part, name in zip(parts, PARTS, strict=True):
            part.__name__, part._parts = f"{name}_reward", (name,)
            part._health, part._healths = Health(), weakref.WeakKeyDictionary()
            if name != "preference":
                settles = name == "correctness" and self.config.settle_unknown
                part.config = replace(self.config, weight=0, settle_unknown=settles)
        return parts

    def __call__(self, prompts: Sequence[Chat], completions: Sequence[Chat], **keywords: Any) -> list[float]:
        """Returns each completion's reward. `keywords` are the data set's columns, and the hooks that TRL passes."""
        if not len(completions):
            return []
        context = TrainerContext(keywords)
        config = _faded(self.config, keywords.get("trainer_state"))
        keywords |= {"prompts": prompts, "completions": completions}
        # A group may be split across ranks, so every rank sees all completions, and then judges every n-th group.
        by_rank = context.on_every_rank(lambda: check_completions(context, config, self._correctness, keywords))
        batch = list(chain.from_iterable(by_rank))
        size = context.group_size(config, [text_of(completion.task) for completion in batch])
        groups = [batch[start : start + size] for start in range(0, len(batch), size)]
        own_groups = groups[context.rank :: context.ranks]
        rank_results = context.on_every_rank(
            lambda: judge_groups(own_groups, self._verifier(context, size, batch), config)
        )
        verdicts = [rank_results[n % context.ranks].verdicts[n // context.ranks] for n in range(len(groups))]
        health = self.health_of(context.trainer)
        health.observe(groups, verdicts, config.settle_unknown)

        terms = reward_terms(groups, verdicts, config, health.trust.share)
        rewards = np.sum([terms[name] for name in self._parts], axis=0)
        context.protect_from_scaling(rewards, [verdict.all_equally_correct for verdict in verdicts])
        if context.trainer is None:
            rewards = for_blind_trainer(rewards, verdicts, config)
        start = sum(map(len, by_rank[: context.rank]))
        local = slice(start, start + len(completions))
        if log_extra := keywords.get("log_extra"):
            for name in self._parts:
                log_extra(name, terms[name].ravel()[local].tolist())
        if log_metric := keywords.get("log_metric"):
            for name, value in self._metrics(terms, groups, verdicts, rank_results, health).items():
                if value is not None:
                    log_metric(f"verifier/{name}", float(value))
        return list(rewards.ravel()[local].tolist())

    def judge_of(self, trainer: object) -> RankingVerifier | None:
        """The verifier that judges for this trainer, once there is one."""
        return self._judges.get(trainer, self.verifier)

    def health_of(self, trainer: object) -> Health:
        """What this trainer's batches have shown so far."""
        return self._health if trainer is None else self._healths.setdefault(trainer, Health())

    def _verifier(self, context: TrainerContext, size: int, batch: list[Completion]) -> RankingVerifier | None:
        ranks_groups = self.config.weight and size > 1
        if not ranks_groups and not self.config.settle_unknown:
            return None
        if self.verifier is not None:
            return self.verifier
        if context.trainer is None:
            raise ValueError(
                "No trainer's policy is at hand to judge. Pass a verifier: VerifierReward(Verifier('org/model'))"
            )
        if context.trainer not in self._judges:
            from verifier_rl.trainers.grpo.self_judge import starting_checkpoint

            graded = any(completion.has_gold for completion in batch)
            settings = self._self_judge or VerifierConfig(rubric="math" if graded else "general")
            self._judges[context.trainer] = starting_checkpoint(context.trainer, settings)
        return self._judges[context.trainer]

    def _metrics(
        self,
        terms: dict[str, Floats],
        groups: list[list[Completion]],
        verdicts: list[Verdict],
        rank_results: list[RankResult],
        health: Health,
    ) -> Metrics:
        metrics: Metrics = {}
        if "correctness" in self._parts:
            metrics |= correctness_metrics(verdicts)
        if "format" in self._parts:
            metrics |= format_metrics(groups)
        if "preference" in self._parts and self.config.weight:
            metrics |= preference_metrics(terms, groups, verdicts) | usage_metrics(rank_results)
            trust = health.trust
            metrics |= {"agreement": trust.agreement, "inflation": trust.inflation, "trust": trust.share}
        return metrics

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_judges", "_healths")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _judges=weakref.WeakKeyDictionary(), _healths=weakref.WeakKeyDictionary())


def _faded(config: GroupRewardConfig, state: object) -> GroupRewardConfig:
    if config.fade_steps is None:
        return config
    if not hasattr(state, "global_step"):
        raise ValueError("fade_steps needs a trainer that passes its trainer_state to rewards, as GRPOTrainer does")
    return replace(config, weight=config.weight * max(0.0, 1 - state.global_step / config.fade_steps))


verifier_reward = VerifierReward()
"""The default reward, judged by the starting checkpoint of whichever trainer calls it."""
