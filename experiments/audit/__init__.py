"""Is this verifier any good on this task?"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import gymnasium as gym

from verifier_rl.configs.fit import FIT_FRAMES, AuditConfig
from verifier_rl.experiments.audit import rollouts, solutions
from verifier_rl.experiments.audit.report import FORMAT_VERSION, AuditReport, CheckResult, audit_page, verdict
from verifier_rl.experiments.audit.sampling import draw_sample
from verifier_rl.experiments.audit.search import search_for_exploits
from verifier_rl.experiments.audit.sweep import measuring_cost, sweep_settings
from verifier_rl.rewards.data.read import read_data
from verifier_rl.rewards.data.solutions import Problem
from verifier_rl.rewards.protocols import ProgressVerifier, RankingVerifier
from verifier_rl.rewards.rollouts import Rollout
from verifier_rl.rewards.storage import write_json
from verifier_rl.rewards.verifier import Verifier
from verifier_rl.wrappers.task import Success, WithTask


def audit_verifier(
    verifier: ProgressVerifier | RankingVerifier,
    data: str | os.PathLike[str] | Iterable[Rollout] | Iterable[Problem],
    out: str | os.PathLike[str] | None = None,
    config: AuditConfig = AuditConfig(),
    *,
    task: str | None = None,
    cameras: Sequence[str] = (),
    env: gym.Env[Any, Any] | None = None,
    success: Success | None = None,
) -> AuditReport:
    """Check a verifier on labelled data, and on tampered copies of it, before anything is trained on its scores.

    Args:
        verifier: A `Verifier`, or your own object. Rollouts need its `progress`. Solutions need its `score` and
            `rank`, and its `progress` too if their steps are labelled.
        data: Rollouts, or problems with labelled solutions, or a file, folder or Hub id that holds either.
        out: A folder to write `audit.json` and `audit.html` in.
        config: How much is audited. Its `sweep` needs a `Verifier`.
        task: For files: the instruction, in place of any that they hold.
        cameras: For files: which cameras' views to read. By default, those that the verifier was fitted on.
        env: The env that the rollouts are of, to search for a failure that scores like a success.
        success: For an env with no success flag: a key of `info`, or a function of the observation and the info.

    Returns:
        The verdict, which is pass, fail or inconclusive, with the checks and the figures behind it.

    Example:
        ```python
        from verifier_rl import Verifier, audit_verifier

        report = audit_verifier(Verifier("Qwen/Qwen3-VL-8B-Instruct"), "rollouts/", out="runs/audit")
        print(report["verdict"], report["metrics"]["auroc"])
        ```
    """
    if isinstance(data, str | os.PathLike):
        cameras = cameras or (verifier.cameras if isinstance(verifier, Verifier) else ())
        data = read_data(data, max(config.frames, FIT_FRAMES), labelled=True, task=task, cameras=cameras)
    backend = getattr(verifier, "backend", None)
    uncached_backend = getattr(backend, "inner", backend)
    manifest = getattr(uncached_backend, "manifest", None)
    sample = draw_sample(data, set(manifest.fitted_on if manifest else ()), config)
    on_text = not isinstance(sample.items[0], Rollout)
    if on_text and env is not None:
        raise ValueError("An env can be searched only in an audit of rollouts")
    subject: ModuleType = solutions if on_text else rollouts
    with measuring_cost(verifier) as cost:
        findings = subject.audit(verifier, sample.items, config)
        if env is not None:
            described = WithTask(env, None, success)
            judge, audited = cast(ProgressVerifier, verifier), cast(list[Rollout], sample.items)
            search_for_exploits(judge, described, audited, config, findings)
    report: AuditReport = {
        "format_version": FORMAT_VERSION,
        "verdict": verdict(findings.checks),
        "verifier": asdict(verifier.config) if isinstance(verifier, Verifier) else {"model": type(verifier).__name__},
        "data": {
            "kind": "problems" if on_text else "rollouts",
            "count": len(sample.items),
            "held_out": sample.held_out,
        },
        "checks": [cast(CheckResult, asdict(check)) for check in findings.checks],
        "metrics": findings.metrics,
        "cost": cost,
        "sweep": [],
        "notes": sample.notes + findings.notes,
    }
    if config.sweep:
        report["sweep"] = sweep_settings(
            cast(Verifier, verifier),
            lambda variant, found: subject.measure(variant, sample.items, found),
            on_text=on_text,
            fitted=manifest is not None,
        )
    if out is not None:
        write_json(Path(out, "audit.json"), report)
        audit_page(report, findings).write(Path(out, "audit.html"))
    return report
