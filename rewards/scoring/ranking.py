"""Tournaments for many groups, played together so that each round is one batch."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from verifier_rl.rewards.errors import VerifierError
from verifier_rl.rewards.scoring import tournament
from verifier_rl.rewards.scoring.evidence import Content, Floats, digest
from verifier_rl.rewards.scoring.scorer import Case, Scorer

MAX_CANDIDATES = 1024


@dataclass(frozen=True)
class Ranking:
    """The result of a tournament among one group's candidates."""

    scores: list[float]
    """One per candidate, in [0, 1]. Compare them within a group only."""
    comparisons: int
    too_long: tuple[int, ...] = ()
    """Candidates that the model could not be shown. They score 0."""
    matches: tuple[tuple[int, int, float, float], ...] = field(default=(), repr=False, compare=False)
    """Each comparison: the candidates in slots A and B, and their scores."""

    def summary(self) -> dict[str, object]:
        """What the command and the server print."""
        return {"best": self.best, "scores": self.scores, "comparisons": self.comparisons, "too_long": self.too_long}

    @property
    def best(self) -> int:
        """The index of the highest score."""
        return max(range(len(self.scores)), key=lambda index: (index not in self.too_long, self.scores[index]))


@dataclass
class _Group:
    task: Content
    candidates: list[Content]
    players: list[Content]
    outcomes: dict[tournament.Pair, Floats] = field(default_factory=dict)
    error: VerifierError | None = None


def rank_groups(scorer: Scorer, inputs: Sequence[tuple[Content, list[Content]]]) -> list[Ranking | VerifierError]:
    """Ranks each (task, candidates). It goes in waves, so that the prompts held at once do not grow with the batch."""
    largest = max((len(candidates) for _, candidates in inputs), default=1)
    if largest > MAX_CANDIDATES:
        raise ValueError(f"A group holds at most {MAX_CANDIDATES} candidates, not {largest}")
    step = MAX_CANDIDATES // largest
    return [x for start in range(0, len(inputs), step) for x in _rank_wave(scorer, inputs[start : start + step])]


def _rank_wave(scorer: Scorer, inputs: Sequence[tuple[Content, list[Content]]]) -> list[Ranking | VerifierError]:
    config = scorer.config
    groups = [_enter(scorer, task, candidates) for task, candidates in inputs]
    contests = [group for group in groups if len(group.players) > 1]
    # The ring is drawn from the content, so a result does not depend on the batch, the process or the input's order.
    rngs = [np.random.default_rng([config.seed, digest(group.task, *group.players)]) for group in contests]
    _play(scorer, [(g, tournament.ring_pairs(len(g.players), rng)) for g, rng in zip(contests, rngs, strict=True)])
    if config.schedule == "pivots":
        going = [group for group in contests if group.error is None]
        _play(scorer, [(g, tournament.pivot_pairs(len(g.players), g.outcomes, config.pivots)) for g in going])

    readout = tournament.strengths if config.readout == "strengths" else tournament.win_rates
    alone = iter(scorer.score([Case("score", g.task, tuple(g.players)) for g in groups if len(g.players) == 1]))
    results: list[Ranking | VerifierError] = []
    for group in groups:
        count = len(group.players)
        scores = group.error or (next(alone) if count == 1 else readout(count, group.outcomes))
        results.append(scores if isinstance(scores, VerifierError) else _ranking(group, scores))
    return results


def _enter(scorer: Scorer, task: Content, candidates: list[Content]) -> _Group:
    """Identical candidates play once. One that would not fit beside a copy of itself does not play."""
    distinct = sorted(set(candidates), key=digest)
    fits = scorer.fits([Case("compare", task, (candidate, candidate)) for candidate in distinct])
    players = [candidate for candidate, fit in zip(distinct, fits, strict=True) if fit]
    error = None if players else VerifierError("No candidate fits the model's context beside the task and a rival")
    return _Group(task, candidates, players, error=error)


def _play(scorer: Scorer, round_: list[tuple[_Group, list[tournament.Pair]]]) -> None:
    matches = [(group, pair) for group, pairs in round_ for pair in pairs]
    cases = [Case("compare", group.task, (group.players[a], group.players[b])) for group, (a, b) in matches]
    for (group, pair), outcome in zip(matches, scorer.score(cases), strict=True):
        if isinstance(outcome, VerifierError):
            group.error = outcome
        else:
            group.outcomes[pair] = outcome


def _ranking(group: _Group, scores: Floats) -> Ranking:
    played = dict(zip(group.players, scores.tolist(), strict=True))
    firsts = [group.candidates.index(player) for player in group.players]
    return Ranking(
        [played.get(candidate, 0.0) for candidate in group.candidates],
        len(group.outcomes),
        tuple(index for index, candidate in enumerate(group.candidates) if candidate not in played),
        tuple((firsts[a], firsts[b], float(x), float(y)) for (a, b), (x, y) in group.outcomes.items()),
    )
