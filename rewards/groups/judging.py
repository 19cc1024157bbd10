"""Ask the verifier about one rank's share of a batch's groups."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from verifier_rl.configs.group_reward import GroupRewardConfig
from verifier_rl.rewards.errors import VerifierError
from verifier_rl.rewards.groups.preference import LIMIT, standardise, tampers
from verifier_rl.rewards.groups.rows import Completion
from verifier_rl.rewards.groups.transcripts import text_of
from verifier_rl.rewards.protocols import ask_each, checked
from verifier_rl.rewards.scoring.evidence import Floats
from verifier_rl.rewards.verifier import Verifier


@dataclass
class Verdict:
    """One group."""

    correct: Floats
    """NaN where it is unknown."""
    preference: Floats
    scores: Floats | None = None
    """The verifier's scores of the completions that it read. None if it was not asked, or failed."""
    failure: VerifierError | None = None

    @property
    def all_equally_correct(self) -> bool:
        """Whether no answer is known to be more right than another."""
        return len(set(self.correct[~np.isnan(self.correct)])) <= 1


@dataclass
class RankResult:
    verdicts: list[Verdict]
    usage: dict[str, Any] = field(default_factory=dict)


def judge_groups(groups: Sequence[Sequence[Completion]], verifier: Any, config: GroupRewardConfig) -> RankResult:
    """With no verifier, only the rules speak."""
    before = replace(verifier.usage) if isinstance(verifier, Verifier) else None
    settled = _settle(groups, verifier) if config.settle_unknown and verifier is not None else {}
    verdicts = [Verdict(_correctness(group, settled), np.zeros(len(group))) for group in groups]
    if verifier is not None and config.weight:
        wanted = [
            pair for pair in zip(groups, verdicts, strict=True) if pair[1].all_equally_correct or not config.only_ties
        ]
        _prefer(wanted, verifier, config.min_spread)
    return RankResult(verdicts, asdict(verifier.usage.since(before)) if before else {})


def _settle(groups: Sequence[Sequence[Completion]], verifier: Any) -> dict[tuple[str, str], float]:
    disputes = list(dict.fromkeys(row.dispute for group in groups for row in group if row.dispute))
    questions = [(f"Give a final answer that means the same as this one: {gold}", given) for gold, given in disputes]
    scores = ask_each(verifier, "score", questions)
    return {
        key: float(score > 0.5)
        for key, score in zip(disputes, scores, strict=True)
        if not isinstance(score, VerifierError)
    }


def _correctness(group: Sequence[Completion], settled: dict[tuple[str, str], float]) -> Floats:
    correct = np.array([settled.get(row.dispute, row.correct) if row.dispute else row.correct for row in group])
    unsettled = np.isnan(correct).any() or not any(row.dispute in settled for row in group)
    return np.full(len(group), np.nan) if group[0].gold_unreadable and unsettled else correct


def _prefer(groups: list[tuple[Sequence[Completion], Verdict]], verifier: Any, min_spread: float) -> None:
    """Duplicates are judged once. A completion that tampers, or is too long to read, gets the lowest preference."""
    asked = []
    for group, verdict in groups:
        prompt = text_of(group[0].task)
        distinct = list(dict.fromkeys(row.shown for row in group))
        honest = [text for text in distinct if not tampers(text, prompt)]
        if len(honest) > 1:
            asked.append((group, verdict, honest))
        elif honest:
            verdict.preference[[row.shown not in honest for row in group]] = -LIMIT
    rankings = ask_each(verifier, "rank", [(group[0].task, honest) for group, _, honest in asked])
    for (group, verdict, honest), ranking in zip(asked, rankings, strict=True):
        scores = checked(getattr(ranking, "scores", ranking), len(honest), unit=False)
        if isinstance(scores, VerifierError):
            verdict.failure = scores
            continue
        read = {text: scores[n] for n, text in enumerate(honest) if n not in getattr(ranking, "too_long", ())}
        verdict.scores = np.array([read[row.shown] for row in group if row.shown in read])
        verdict.preference[:] = -LIMIT
        verdict.preference[[row.shown in read for row in group]] = standardise(verdict.scores, min_spread)
