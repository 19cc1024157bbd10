"""What an audit costs, and how accuracy and cost change with the verifier's settings."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from verifier_rl.experiments.reporting.estimates import Findings
from verifier_rl.rewards.verifier import Verifier

type Cost = dict[str, float | None]


@contextmanager
def measuring_cost(verifier: object) -> Iterator[Cost]:
    """A dict that is filled at the end of the block: its seconds, and what a `Verifier` used in it."""
    cost: Cost = {}
    before = replace(verifier.usage) if isinstance(verifier, Verifier) else None
    start = time.perf_counter()
    yield cost
    cost["seconds"] = time.perf_counter() - start
    if isinstance(verifier, Verifier) and before is not None:
        used = verifier.usage.since(before)
        for name in ("computed_tokens", "generated_tokens", "images", "letter_mass"):
            cost[name] = getattr(used, name)


def sweep_settings(
    verifier: Verifier, measure: Callable[[Verifier, Findings], object], *, on_text: bool, fitted: bool
) -> list[dict[str, object]]:
    """Change one setting at a time, and give a row of `measure`'s headline figures and their cost for each."""
    rows: list[dict[str, object]] = []
    for change in _changes(verifier, on_text, fitted):
        variant, findings = verifier.with_settings(**change), Findings()
        with measuring_cost(variant) as cost:
            measure(variant, findings)
        setting = ", ".join(f"{name}={value}" for name, value in change.items()) or "as given"
        metrics = findings.metrics
        headline: dict[str, object] = {
            name: metrics[name] for name in ("voc", "pair_accuracy", "auroc") if name in metrics
        }
        rows.append({"setting": setting, **headline, **cost})
    return rows


def _changes(verifier: Verifier, on_text: bool, fitted: bool) -> Iterator[dict[str, Any]]:
    """Those that would ask the same questions again are left out."""
    config = verifier.config
    yield {}
    yield {"discrete": not config.discrete}
    for levels in (2, 5, 20):
        if levels != config.granularity:
            yield {"granularity": levels}
    if fitted:
        return
    if verifier.rubric and len(verifier.rubric.criteria) > 1:
        yield {"criteria": 1}
    if on_text and config.repeats == 1:
        yield {"repeats": 2}
    yield {"analysis": not config.analysis}
    yield {"analysis": True, "repeats": config.repeats + 2}
