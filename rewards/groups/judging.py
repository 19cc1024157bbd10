"""Ask the verifier about the groups of a batch that fall to one rank."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from verifier_rl.configs.group_reward import GroupRewardConfig
from verifier_rl.rewards.errors import VerifierError
from verifier_rl.rewards.groups.completions import Completion
from verifier_rl.rewards.groups.preference import LIMIT, standardise
from verifier_rl.rewards.protocols import RankingVerifier, ask_each, checked
from verifier_rl.rewards.scoring.evidence import Floats
from verifier_rl.rewards.verifier import Verifier


@dataclass
class Verdict:
    """The correctness and the preference of each completion in one group."""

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
    """What one rank (process) found: its groups' verdicts, and the fields of the `Usage` that they took."""

    verdicts: list[Verdict]
    usage: dict[str, Any] = field(default_factory=dict)


def judge_groups(
    groups: Sequence[Sequence[Completion]], verifier: RankingVerifier | None, config: GroupRewardConfig
) -> RankResult:
    """Gives each group its verdict. With no verifier, it holds only what the rules say."""
    usage = verifier.usage if isinstance(verifier, Verifier) else None
    before = replace(usage) if usage else None
    settled = _settle(groups, verifier) if config.settle_unknown and verifier is not None else {}
    verdicts = [Verdict(_correctness(group, settled), np.zeros(len(group))) for group in groups]
    if verifier is not None and config.weight:
        wanted = [
            (group, verdict)
            for group, verdict in zip(groups, verdicts, strict=True)
            if verdict.all_equally_correct or not config.only_ties
        ]
        _prefer(wanted, verifier, config.min_spread)
    return RankResult(verdicts, asdict(usage.since(before)) if usage and before else {})


def _settle(groups: Sequence[Sequence[Completion]], verifier: RankingVerifier) -> dict[tuple[str, str], float]:
    disputes = list(dict.fromkeys(completion.dispute for group in groups for completion in group if completion.dispute))
    questions = [(f"Give a final answer that means the same as this one: {gold}", given) for gold, given in disputes]
    scores = ask_each(verifier, "score", questions)
    return {
        key: float(score > 0.5)
        for key, score in zip(disputes, scores, strict=True)
        if not isinstance(score, VerifierError)
    }


def _correctness(group: Sequence[Completion], settled: dict[tuple[str, str], float]) -> Floats:
    correct = np.array([completion.correct for completion in group])
    for index, completion in enumerate(group):
        if completion.dispute in settled:
            correct[index] = settled[completion.dispute]
    unsettled = np.isnan(correct).any() or not any(completion.dispute in settled for completion in group)
    return np.full(len(group), np.nan) if group[0].gold_unreadable and unsettled else correct


def _prefer(groups: list[tuple[Sequence[Completion], Verdict]], verifier: RankingVerifier, min_spread: float) -> None:
    """Duplicates are judged once. A completion that tampers, or is too long to read, gets the lowest preference."""
    asked = []
    for group, verdict in groups:
        honest = list(dict.fromkeys(completion.shown for completion in group if not completion.tampers))
        if len(honest) > 1:
            asked.append((group, verdict, honest))
        elif honest:
            verdict.preference[[completion.shown not in honest for completion in group]] = -LIMIT
    rankings = ask_each(verifier, "rank", [(group[0].task, honest) for group, _, honest in asked])
    for (group, verdict, honest), ranking in zip(asked, rankings, strict=True):
        scores = checked(getattr(ranking, "scores", ranking), len(honest), unit=False)
        if isinstance(scores, VerifierError):
            verdict.failure = scores
            continue
        read = {text: scores[n] for n, text in enumerate(honest) if n not in getattr(ranking, "too_long", ())}
        verdict.scores = np.array([read[completion.shown] for completion in group if completion.shown in read])
        verdict.preference[:] = -LIMIT
        verdict.preference[[completion.shown in read for completion in group]] = standardise(verdict.scores, min_spread)
