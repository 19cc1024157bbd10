"""Is this verifier any good on this task?"""

import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from verifier_rl.configs.fit import AuditConfig
from verifier_rl.experiments.audit import rollouts as audit_rollouts
from verifier_rl.experiments.audit import solutions as audit_solutions
from verifier_rl.experiments.reporting.estimates import Findings
from verifier_rl.experiments.reporting.page import Page, show
from verifier_rl.rewards.data.fingerprints import fingerprint
from verifier_rl.rewards.data.read_rollouts import holds_rollouts, read_rollouts
from verifier_rl.rewards.data.read_solutions import read_solutions
from verifier_rl.rewards.data.solutions import Problem
from verifier_rl.rewards.data.tables import SUFFIXES
from verifier_rl.rewards.progress.shaping import evenly_spaced
from verifier_rl.rewards.rollouts import Rollout
from verifier_rl.rewards.storage import write_json
from verifier_rl.rewards.verifier import Verifier

FORMAT_VERSION = 1
_VERDICTS = {
    "pass": "Pass: it passed every check on this data.",
    "fail": "Fail: do not train on this verifier.",
    "inconclusive": "Inconclusive: it failed no check, but this data cannot settle them all.",
}


def read_data(
    source: str | os.PathLike[str], frames: int, *, labelled: bool, task: str | None = None, camera: str | None = None
) -> Iterable[Rollout] | list[Problem]:
    """Rollouts or solutions, whichever the source holds."""
    path = Path(source)
    if path.exists() and holds_rollouts(path):
        return read_rollouts(path, frames, task, camera)
    if path.is_dir() and not any(file.suffix.lower() in (*SUFFIXES, ".arrow") for file in path.rglob("*")):
        raise ValueError(f"{path} holds no rollouts (.npz, video, LeRobot) and no tables ({', '.join(SUFFIXES)})")
    return read_solutions(os.fspath(source), labelled=labelled)


def audit_verifier(
    verifier: Any,
    data: str | os.PathLike[str] | Iterable[Rollout] | Iterable[Problem],
    out: str | os.PathLike[str] | None = None,
    config: AuditConfig = AuditConfig(),
) -> dict[str, Any]:
    """The verdict with its checks and figures. With `out`, also `audit.json` and `audit.html` in that folder."""
    if isinstance(data, str | os.PathLike):
        data = read_data(data, config.frames, labelled=True)
    backend = getattr(verifier, "backend", None)
    manifest = getattr(getattr(backend, "inner", backend), "manifest", None)
    items, notes, fresh = _choose(data, set(manifest.fitted_on if manifest else ()), config)
    kind: Any = audit_rollouts if isinstance(items[0], Rollout) else audit_solutions
    findings, cost = _costed(verifier, lambda: kind.audit(verifier, items, config))
    passed = {check.passed for check in findings.checks}
    report = {
        "format_version": FORMAT_VERSION,
        "verdict": "fail" if False in passed else "inconclusive" if None in passed else "pass",
        "verifier": asdict(verifier.config) if isinstance(verifier, Verifier) else {"model": type(verifier).__name__},
        "data": {"kind": "rollouts" if kind is audit_rollouts else "problems", "count": len(items), "held_out": fresh},
        "checks": [asdict(check) for check in findings.checks],
        "metrics": findings.metrics,
        "cost": cost,
        "sweep": list(_sweep(verifier, kind, items, fitted=manifest is not None)) if config.sweep else [],
        "notes": notes + findings.notes,
    }
    if out is not None:
        write_json(Path(out, "audit.json"), report)
        _page(report, findings).write(Path(out, "audit.html"))
    return report


def summary(report: dict[str, Any]) -> str:
    lines = [f"{result:8}{name}: {show(measured)}; needs {needed}" for name, measured, needed, result in _rows(report)]
    return "\n".join([*lines, *report["notes"], _VERDICTS[report["verdict"]]])


def _choose(data: Iterable[Any], seen: set[str], config: AuditConfig) -> tuple[list[Any], list[str], bool]:
    """A random sample, holding no more than it in memory. Data that the verifier was fitted on is a last resort."""
    rng = np.random.default_rng(config.sample_seed)
    pools: dict[bool, list[tuple[float, Any]]] = {True: [], False: []}
    fitted = 0
    for item in data:
        if isinstance(item, Rollout):
            item = replace(item, frames=item.frames[evenly_spaced(len(item.frames), config.frames)], steps=())
        known = bool(seen) and fingerprint(item) in seen
        fitted += known
        pools[known].append((rng.random(), item))
        if 0 < config.limit < len(pools[known]):
            pools[known] = sorted(pools[known], key=lambda entry: entry[0])[: config.limit]
    if not (pool := pools[False] or pools[True]):
        raise ValueError("There is nothing to audit on")
    note = (
        f"Left out {fitted} that the verifier was fitted on."
        if pools[False]
        else "The verifier was fitted on all of this data, so these figures flatter it. Audit it on new data."
    )
    return [item for _, item in sorted(pool, key=lambda entry: entry[0])], [note] if fitted else [], bool(pools[False])


def _costed(verifier: Any, job: Any) -> tuple[Any, dict[str, Any]]:
    before, start = replace(verifier.usage) if isinstance(verifier, Verifier) else None, time.perf_counter()
    result = job()
    cost: dict[str, Any] = {"seconds": time.perf_counter() - start}
    if before is not None:
        used = verifier.usage.since(before)
        cost |= {name: getattr(used, name) for name in ("computed_tokens", "generated_tokens", "images")}
        cost["letter_mass"] = used.letter_mass
    return result, cost


def _sweep(verifier: Verifier, kind: Any, items: list[Any], fitted: bool) -> Iterator[dict[str, Any]]:
    """One setting changes at a time. Those that would ask the same questions again are left out."""
    config = verifier.config
    changes: list[dict[str, Any]] = [{}, {"discrete": not config.discrete}]
    changes += [{"granularity": levels} for levels in (2, 5, 20) if levels != config.granularity]
    if not fitted:
        changes += [{"criteria": 1}] if verifier.rubric and len(verifier.rubric.criteria) > 1 else []
        changes += [{"repeats": 2}] if kind is audit_solutions and config.repeats == 1 else []
        changes += [{"analysis": not config.analysis}, {"analysis": True, "repeats": config.repeats + 2}]
    for change in changes:
        variant, findings = verifier.with_settings(**change), Findings()
        _, cost = _costed(variant, lambda: kind.measure(variant, items, findings))  # noqa: B023
        headline: dict[str, Any] = {
            name: findings.metrics[name] for name in ("voc", "pair_accuracy", "auroc") if name in findings.metrics
        }
        yield {"setting": ", ".join(f"{k}={v}" for k, v in change.items()) or "as given", **headline, **cost}


def _rows(report: dict[str, Any]) -> list[tuple[str, Any, str, str]]:
    words = {True: "pass", False: "FAIL", None: "unknown"}
    return [(x["name"], x["measured"], x["needed"], words[x["passed"]]) for x in report["checks"]]


def _page(report: dict[str, Any], findings: Findings) -> Page:
    page = Page(f"Audit of {report['verifier']['model']}")
    page.text(_VERDICTS[report["verdict"]], "h2")
    data = report["data"]
    page.text(f"{data['count']} {data['kind']}. Brackets hold 95% intervals, from resampling whole {data['kind']}.")
    for note in report["notes"]:
        page.text(note)
    page.table(["Check", "Measured", "Needed", "Result"], _rows(report))
    for figure, description in findings.figures:
        page.figure(figure, description)
    page.text("All figures", "h2")
    page.table(
        ["Figure", "Value"], [(name.replace("_", " "), x) for name, x in (report["metrics"] | report["cost"]).items()]
    )
    if sweep := report["sweep"]:
        page.text("Accuracy against cost", "h2")
        page.table([name.replace("_", " ") for name in sweep[0]], [list(row.values()) for row in sweep])
    return page
