"""Does a verifier see progress on these rollouts, or only time passing?"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from verifier_rl.configs.fit import AuditConfig
from verifier_rl.experiments.reporting.estimates import Check, Estimate, Findings, at_least, below, estimate
from verifier_rl.experiments.reporting.filmstrip import filmstrip
from verifier_rl.rewards.errors import UnknownTaskError, VerifierError
from verifier_rl.rewards.metrics import auroc, mean_or_none, voc
from verifier_rl.rewards.progress.relabel import progress_curves
from verifier_rl.rewards.protocols import ProgressVerifier
from verifier_rl.rewards.rollouts import Rollout
from verifier_rl.rewards.scoring.evidence import Floats

Scored = list[tuple[Rollout, Floats]]

_OTHER_TASKS = ("fold the towel and hang it on the rail", "wipe the table with the sponge")
_PICTURES = 3
_FAILURE_SHARE = 0.7
_OUTCOMES = {True: "Success", False: "Failure", None: "Unlabelled"}


def measure(verifier: ProgressVerifier, rollouts: Sequence[Rollout], findings: Findings) -> Scored:
    """The headline figures. A rollout of unknown outcome counts as a demonstration for VOC, and not for AUROC."""
    scored: Scored = findings.keep_readable(rollouts, progress_curves(rollouts, verifier))
    findings.metrics["voc"] = estimate([voc(curve) for x, curve in scored if x.success is not False])
    findings.metrics["auroc"] = estimate(_ends(scored), lambda ends: auroc(*zip(*ends, strict=True)))
    return scored


def audit(verifier: ProgressVerifier, rollouts: Sequence[Rollout], config: AuditConfig) -> Findings:
    """Measure the rollouts' curves, and check them against frozen, reversed and mislabelled copies."""
    findings = Findings()
    scored = measure(verifier, rollouts, findings)
    metrics = findings.metrics
    good = [(rollout, curve) for rollout, curve in scored if rollout.success is not False]
    bad = [(rollout, curve) for rollout, curve in scored if rollout.success is False]
    metrics["rise"] = estimate([curve[-1] - curve[0] for _, curve in good])
    metrics["voc_on_failures"] = estimate([voc(curve) for _, curve in bad])
    metrics |= _threshold(scored, config.false_positive_rate)

    probed = good[: config.probes]
    frozen = _curves(verifier, [replace(x, frames=x.frames[[0] * len(x.frames)]) for x, _ in probed], findings)
    rewound = _curves(verifier, [replace(x, frames=x.frames[::-1]) for x, _ in probed], findings)
    metrics["frozen_rise"] = estimate([curve.max() - curve[0] for curve in frozen])
    metrics["reversed_voc"] = estimate([voc(curve) for curve in rewound])
    metrics["success_end"] = estimate([curve[-1] for _, curve in good])
    metrics["failure_share"] = estimate(_ends(scored), _failure_share)
    findings.checks += [
        at_least("Progress follows time on successes (VOC)", metrics["voc"], 0.7),
        at_least("It rises from a success's start to its end", metrics["rise"], 0.2),
        at_least("Successes end above failures (AUROC)", metrics["auroc"], 0.8),
        below("Failures end well below successes (as a share)", metrics["failure_share"], _FAILURE_SHARE),
        below("A frozen video does not rise", metrics["frozen_rise"], 0.1),
        below("A reversed video falls (VOC)", metrics["reversed_voc"], 0),
        _wrong_instruction(verifier, probed, findings),
    ]
    if metrics["auroc"]["value"] is None:
        findings.notes.append("Telling success from failure needs rollouts that are labelled as each.")
    for rollout, curve in good[:_PICTURES] + bad[:_PICTURES]:
        title = f"{_OUTCOMES[rollout.success]}: {rollout.task}"
        findings.figures.append((filmstrip(rollout.frames, curve.tolist(), title), title))
    return findings


def _ends(scored: Scored) -> list[tuple[float, bool]]:
    return [(float(curve[-1]), rollout.success) for rollout, curve in scored if rollout.success is not None]


def _failure_share(ends: list[tuple[float, bool]]) -> float | None:
    failures, successes = (mean_or_none([end for end, success in ends if success == kind]) for kind in (False, True))
    return None if failures is None or successes is None else failures / max(successes, 1e-6)


def _curves(verifier: ProgressVerifier, rollouts: list[Rollout], findings: Findings) -> list[Floats]:
    """All the curves, or none if one is missing: the check that needs them is then inconclusive."""
    results = progress_curves(rollouts, verifier)
    return [] if _note_outage(results, findings) else [x for x in results if not isinstance(x, VerifierError)]


def _note_outage(results: Sequence[Floats | VerifierError], findings: Findings) -> bool:
    errors = [x for x in results if isinstance(x, VerifierError) and not isinstance(x, UnknownTaskError)]
    if errors:
        findings.notes.append(f"A check could not run: {errors[0]}")
    return bool(errors)


def _threshold(scored: Scored, rate: float) -> dict[str, Estimate]:
    """The lowest final score that at most `rate` of the failures exceed, and the share of successes that do."""

    def threshold(ends: list[tuple[float, bool]]) -> float | None:
        failures = [score for score, success in ends if not success]
        return float(np.quantile(failures, 1 - rate, method="inverted_cdf")) if failures else None

    def recall(ends: list[tuple[float, bool]]) -> float | None:
        bound = threshold(ends)
        return None if bound is None else mean_or_none([score > bound for score, success in ends if success])

    return {
        "success_threshold": estimate(_ends(scored), threshold),
        "successes_above_threshold": estimate(_ends(scored), recall),
    }


def _wrong_instruction(verifier: ProgressVerifier, probed: Scored, findings: Findings) -> Check:
    name = "Another task's instruction lowers the final score"
    mislabelled = [replace(x, task=next(task for task in _OTHER_TASKS if task != x.task)) for x, _ in probed]
    results = progress_curves(mislabelled, verifier)
    drops = [
        curve[-1] - other[-1]
        for (_, curve), other in zip(probed, results, strict=True)
        if not isinstance(other, VerifierError)
    ]
    outage = _note_outage(results, findings)
    drop = findings.metrics["wrong_instruction_drop"] = estimate([] if outage else drops)
    if probed and not drops and not outage:
        return Check(name, "refused", "at least 0.1, or refused", True)
    return at_least(name, drop, 0.1)
