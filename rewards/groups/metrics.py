"""The figures that the group reward logs for a batch. Each is None where the batch cannot define it."""

from collections.abc import Mapping, Sequence

import numpy as np

from verifier_rl.rewards.backends.base import Usage
from verifier_rl.rewards.groups.completions import Completion
from verifier_rl.rewards.groups.judging import RankResult, Verdict
from verifier_rl.rewards.metrics import correlation, mean_or_none
from verifier_rl.rewards.scoring.evidence import Floats

type Metrics = dict[str, float | None]

_COUNTS = ("comparisons", "prompt_tokens", "computed_tokens", "generated_tokens")


def correctness_metrics(verdicts: Sequence[Verdict]) -> Metrics:
    """The share of right answers among the known ones, and the number of groups in which none is known."""
    correct = np.array([verdict.correct for verdict in verdicts])
    unknown = np.isnan(correct)
    return {"correctness": mean_or_none(correct[~unknown]), "unknown_groups": int(unknown.all(axis=1).sum())}


def format_metrics(groups: Sequence[Sequence[Completion]]) -> Metrics:
    """The share of well-formed completions."""
    return {"format": mean_or_none([completion.well_formed for group in groups for completion in group])}


def preference_metrics(
    terms: Mapping[str, Floats], groups: Sequence[Sequence[Completion]], verdicts: Sequence[Verdict]
) -> Metrics:
    """How large the preference is and what it goes with. `terms` holds each part of the reward, as [groups, size]."""
    preference = terms["preference"]
    scores = [verdict.scores for verdict in verdicts if verdict.scores is not None]
    tied_by_rules = np.ptp(terms["correctness"] + terms["format"], axis=1) == 0
    mixed = [not verdict.all_equally_correct and verdict.scores is not None for verdict in verdicts]
    lengths = np.array([[completion.length for completion in group] for group in groups])
    return {
        "preference": np.abs(preference).mean(),
        "score": mean_or_none([group.mean() for group in scores]),
        "score_spread": mean_or_none([group.std() for group in scores]),
        "failed_groups": sum(verdict.failure is not None for verdict in verdicts),
        "rescued_share": mean_or_none(np.ptp(preference[tied_by_rules], axis=1) > 0),
        "correlation_with_correctness": _correlation_within_groups(preference[mixed], terms["correctness"][mixed]),
        "correlation_with_length": _correlation_within_groups(preference, lengths),
    }


def usage_metrics(rank_results: Sequence[RankResult]) -> Metrics:
    """The verifier's work, summed over all ranks. A user's own verifier reports none."""
    totals = {name: sum(result.usage[name] for result in rank_results) for name in rank_results[0].usage}
    return {"letter_mass": Usage(**totals).letter_mass} | {name: totals.get(name) for name in _COUNTS}


def _correlation_within_groups(x: Floats, y: Floats) -> float | None:
    centred_x = x - x.mean(axis=1, keepdims=True)
    centred_y = y - y.mean(axis=1, keepdims=True)
    return correlation(centred_x.ravel(), centred_y.ravel())
