"""Whether a verifier's view of recent episodes agrees with how they ended."""

from collections.abc import Mapping, Sequence

import numpy as np

from verifier_rl.rewards.metrics import auroc, mean_or_none

_LEAST_FAILURES = 20
_CONFUSED_SHARE = 0.75


def final_scores(finals: Sequence[float], outcomes: Sequence[bool | None]) -> dict[str, float | None]:
    """How episodes' last frames were scored: all of them, the successes, and the failures once there are enough."""
    successes = [final for final, outcome in zip(finals, outcomes, strict=True) if outcome]
    failures = [final for final, outcome in zip(finals, outcomes, strict=True) if outcome is False]
    return {
        "final_score": mean_or_none(finals),
        "success_score": mean_or_none(successes),
        "failure_score": float(np.mean(failures)) if len(failures) >= _LEAST_FAILURES else None,
        "auroc": auroc(finals, [bool(outcome) for outcome in outcomes]),
    }


def confusion(health: Mapping[str, float | None]) -> str | None:
    """Says so if failures end with scores like those of successes, or near 1 where nothing has succeeded yet."""
    failure, success = health.get("failure_score"), health.get("success_score")
    if failure is None or failure < _CONFUSED_SHARE * (1 if success is None else success):
        return None
    successes = "none has succeeded" if success is None else f"successful ones at {success:.2f}"
    return (
        f"The verifier scores failures like successes: recent failed episodes end at {failure:.2f}, and {successes}. "
        "The policy can earn this reward without doing the task."
    )
