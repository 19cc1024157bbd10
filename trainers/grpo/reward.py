"""The reward function for TRL's GRPO and RLOO trainers."""

import copy
import logging
import weakref
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np

from verifier_rl.configs.checks import check_choice
from verifier_rl.configs.group_reward import GroupRewardConfig
from verifier_rl.configs.verifier import VerifierConfig
from verifier_rl.rewards.backends.base import Usage
from verifier_rl.rewards.errors import FatalVerifierError, VerifierError
from verifier_rl.rewards.groups.judging import RankResult, Verdict, judge_groups
from verifier_rl.rewards.groups.rows import Completion, read_rows
from verifier_rl.rewards.groups.transcripts import text_of
from verifier_rl.rewards.metrics import correlation, mean_or_none
from verifier_rl.rewards.protocols import RankingVerifier
from verifier_rl.rewards.scoring.evidence import Floats
from verifier_rl.trainers.grpo.context import TrainerContext

PARTS = ("correctness", "format", "preference")

_log = logging.getLogger(__name__)
_FAILED_BATCHES = 5
_FIRST_FAILED_BATCHES = 3


class VerifierReward:
    """Correctness + format + weight × the verifier's preference, standardised within each group.

    `verifier` is any object whose `rank(task, candidates)` has `.scores`. Without one, the policy's starting checkpoint
    judges, with the settings in `self_judge`. `correctness` replaces `check_answer`, and is either like it or a TRL
    reward function. `settings` are the fields of `GroupRewardConfig`.
    """

    def __init__(
        self,
        verifier: RankingVerifier | None = None,
        *,
        correctness: Callable[..., Any] | None = None,
        self_judge: VerifierConfig = VerifierConfig(rubric="math"),
        **settings: Any,
    ) -> None:
        for name in settings:
            check_choice("setting", name, [field.name for field in fields(GroupRewardConfig)])
        self.config = GroupRewardConfig(**settings)
        for method in ("rank", "score")[: 1 + self.config.settle_unknown]:
            if verifier is not None and not callable(getattr(verifier, method, None)):
                raise TypeError(f"The verifier needs a {method} method, such as Verifier's: got {verifier!r}")
        self.__name__ = "verifier_reward"
        self.verifier, self._correctness, self._self_judge = verifier, correctness, self_judge
        self._parts: Sequence[str] = PARTS
        self._judges: weakref.WeakKeyDictionary[Any, RankingVerifier] = weakref.WeakKeyDictionary()
        self._failed_batches, self._has_worked = 0, False

    def parts(self) -> list[VerifierReward]:
        """Correctness, format and preference as three reward functions, whose sum is this one."""
        parts = [copy.copy(self) for _ in PARTS]
        for part, name in zip(parts, PARTS, strict=True):
            part.__name__, part._parts = f"{name}_reward", (name,)
            if name != "preference":
                settles = name == "correctness" and self.config.settle_unknown
                part.config = replace(self.config, weight=0, settle_unknown=settles)
        return parts

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any], **keywords: Any) -> list[float]:
        if not len(completions):
            return []
        host, config = TrainerContext(keywords), _faded(self.config, keywords.get("trainer_state"))
        keywords |= {"prompts": prompts, "completions": completions}
        # A group may be split across ranks, so every rank sees all rows, and then judges every n-th group.
        by_rank = host.on_every_rank(lambda: read_rows(host, config, self._correctness, keywords))
        rows = [row for some in by_rank for row in some]
        size = host.group_size(config, [text_of(row.task) for row in rows])
        groups = [rows[start : start + size] for start in range(0, len(rows), size)]
        mine = groups[host.rank :: host.ranks]
        shares = host.on_every_rank(lambda: judge_groups(mine, self._verifier(host, size), config))
        verdicts = [shares[n % host.ranks].verdicts[n // host.ranks] for n in range(len(groups))]
        self._count_failures(verdicts)

        terms = {
            "correctness": np.array([_fill_unknown(verdict.correct) for verdict in verdicts]),
            "format": config.format_weight * (np.array([[row.well_formed for row in group] for group in groups]) - 1.0),
            "preference": config.weight * np.array([verdict.preference for verdict in verdicts]),
        }
        rewards = np.sum([terms[name] for name in self._parts], axis=0)
        if size > 1:
            rewards = host.cancel_group_scaling(
                self, config, rewards, [verdict.all_equally_correct for verdict in verdicts]
            )
        start = sum(map(len, by_rank[: host.rank]))
        local = slice(start, start + len(completions))
        if log_extra := keywords.get("log_extra"):
            for name in self._parts:
                log_extra(name, terms[name].ravel()[local].tolist())
        if log_metric := keywords.get("log_metric"):
            for name, value in self._metrics(terms, groups, verdicts, shares).items():
                if value is not None:
                    log_metric(f"verifier/{name}", float(value))
        return list(rewards.ravel()[local].tolist())

    def judge_of(self, trainer: Any) -> RankingVerifier | None:
        """The verifier that judges for this trainer, once there is one."""
        return self._judges.get(trainer, self.verifier)

    def _verifier(self, host: TrainerContext, size: int) -> RankingVerifier | None:
        if not ((self.config.weight and size > 1) or self.config.settle_unknown):
            return None
        if self.verifier is not None:
            return self.verifier
        if host.trainer is None:
            raise ValueError(
                "No trainer's policy is at hand to judge. Pass a verifier: VerifierReward(Verifier('org/model'))"
            )
        if host.trainer not in self._judges:
            from verifier_rl.trainers.grpo.self_judge import starting_checkpoint

            self._judges[host.trainer] = starting_checkpoint(host.trainer, self._self_judge)
            self._failed_batches, self._has_worked = 0, False
        return self._judges[host.trainer]

    def _count_failures(self, verdicts: list[Verdict]) -> None:
        """A batch fails when most of its judged groups do. Every rank counts the same, so all stop together."""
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
        if failures and self._failed_batches >= (_FAILED_BATCHES if self._has_worked else _FIRST_FAILED_BATCHES):
            raise VerifierError(f"The verifier failed in {self._failed_batches} batches in a row: {failures[-1]}")

    def _metrics(
        self,
        terms: dict[str, Floats],
        groups: list[list[Completion]],
        verdicts: list[Verdict],
        shares: list[RankResult],
    ) -> dict[str, float | None]:
        correct = np.array([verdict.correct for verdict in verdicts])
        metrics: dict[str, float | None] = {}
        if "correctness" in self._parts:
            metrics["correctness"] = mean_or_none(correct[~np.isnan(correct)])
            metrics["unknown_groups"] = int(np.isnan(correct).all(axis=1).sum())
        if "format" in self._parts:
            metrics["format"] = mean_or_none([row.well_formed for group in groups for row in group])
        if "preference" not in self._parts or not self.config.weight:
            return metrics
        preference, scores = terms["preference"], [v.scores for v in verdicts if v.scores is not None]
        flat = np.ptp(terms["correctness"] + terms["format"], axis=1) == 0
        mixed = [not verdict.all_equally_correct and verdict.scores is not None for verdict in verdicts]
        lengths = np.array([[row.length for row in group] for group in groups])
        usage = {name: sum(share.usage[name] for share in shares) for name in shares[0].usage}
        return metrics | {
            "preference": np.abs(preference).mean(),
            "score": mean_or_none([group.mean() for group in scores]),
            "score_spread": mean_or_none([group.std() for group in scores]),
            "failed_groups": sum(verdict.failure is not None for verdict in verdicts),
            "rescued_share": mean_or_none(np.ptp(preference[flat], axis=1) > 0),
            "correlation_with_correctness": _within_groups(preference[mixed], terms["correctness"][mixed]),
            "correlation_with_length": _within_groups(preference, lengths),
            "letter_mass": Usage(**usage).letter_mass,
            **{
                name: usage.get(name)
                for name in ("comparisons", "prompt_tokens", "computed_tokens", "generated_tokens")
            },
        }

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_judges"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _judges=weakref.WeakKeyDictionary())


def _faded(config: GroupRewardConfig, state: Any) -> GroupRewardConfig:
    if config.fade_steps is None:
        return config
    if not hasattr(state, "global_step"):
        raise ValueError("fade_steps needs a trainer that passes its trainer_state to rewards, as GRPOTrainer does")
    return replace(config, weight=config.weight * max(0.0, 1 - state.global_step / config.fade_steps))


def _fill_unknown(correct: Floats) -> Floats:
    """An unknown outcome gets the group's mean, which is no advantage and no disadvantage."""
    unknown = np.isnan(correct)
    return np.where(unknown, mean_or_none(correct[~unknown]) or 0.0, correct)


def _within_groups(x: Floats, y: Floats) -> float | None:
    return correlation(*((values - values.mean(axis=1, keepdims=True)).ravel() for values in (x, y)))


verifier_reward = VerifierReward()
"""The default reward, judged by the starting checkpoint of whichever trainer calls it."""
