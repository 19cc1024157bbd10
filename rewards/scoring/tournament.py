"""The Probabilistic Pivot Tournament, as pure functions of the comparisons' outcomes."""

from collections.abc import Mapping
from itertools import combinations

import numpy as np

from verifier_rl.rewards.scoring.evidence import Floats

Pair = tuple[int, int]
"""The candidates in slot A and slot B."""
Outcomes = Mapping[Pair, Floats]
"""Each pair's two scores."""


def ring_pairs(count: int, rng: np.random.Generator) -> list[Pair]:
    """Round one: the neighbours of a random cycle, so that everyone sits once in each slot."""
    order = rng.permutation(count).tolist()
    return list(zip(order, order[1:] + order[:1], strict=True))


def pivot_pairs(count: int, ring: Outcomes, pivots: int) -> list[Pair]:
    """Round two: everyone against the ring's leaders, less the ordered pairs that were already compared."""
    leaders = sorted(np.argsort(-win_rates(count, ring), kind="stable")[:pivots].tolist())
    pairs = [(other, pivot) for other in range(count) if other not in leaders for pivot in leaders]
    return [pair for pair in [*pairs, *combinations(leaders, 2)] if pair not in ring]


def win_rates(count: int, outcomes: Outcomes) -> Floats:
    """Algorithm 1's readout, w/c, with P(a beats b) = sigmoid(R_a − R_b)."""
    pairs, scores = np.array(list(outcomes)), np.array(list(outcomes.values()))
    wins = 1 / (1 + np.exp(scores[:, ::-1] - scores))
    return np.bincount(pairs.ravel(), wins.ravel(), count) / np.bincount(pairs.ravel(), minlength=count)


def strengths(count: int, outcomes: Outcomes) -> Floats:
    """Least squares for R_a − R_b = s_a − s_b + slot bias, centred on the mean score and kept within [0, 1].

    Unlike w/c, it accounts for whom each candidate met and in which slot.
    """
    pairs, scores = np.array(list(outcomes)), np.array(list(outcomes.values()))
    design = np.zeros((len(pairs), count + 1))
    design[np.arange(len(pairs))[:, None], pairs] = [1, -1]
    design[:, -1] = 1
    # The minimum-norm solution sums to zero. Rounding keeps exact ties tied.
    offsets = np.linalg.lstsq(design, scores[:, 0] - scores[:, 1])[0][:count].round(12)
    centre = scores.mean()
    room = np.where(offsets > 0, 1 - centre, centre)
    shrink = np.min(room[offsets != 0] / np.abs(offsets[offsets != 0]), initial=1.0)
    fitted: Floats = np.clip(centre + shrink * offsets, 0, 1)
    return fitted
