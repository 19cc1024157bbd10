"""An audit's result, as JSON, as text and as a page."""

from collections.abc import Sequence
from typing import Literal, TypedDict

from verifier_rl.experiments.audit.sweep import Cost
from verifier_rl.experiments.reporting.estimates import Check, Estimate, Findings
from verifier_rl.experiments.reporting.page import Page, show

type Verdict = Literal["pass", "fail", "inconclusive"]

FORMAT_VERSION = 1
_VERDICTS = {
    "pass": "Pass: it passed every check on this data.",
    "fail": "Fail: do not train on this verifier.",
    "inconclusive": "Inconclusive: it failed no check, but this data cannot settle them all.",
}


class CheckResult(TypedDict):
    """A `Check`, as it is stored."""

    name: str
    measured: Estimate | str
    needed: str
    passed: bool | None


class AuditedData(TypedDict):
    """What was scored, and whether it was new to the verifier."""

    kind: Literal["rollouts", "problems"]
    count: int
    held_out: bool


class AuditReport(TypedDict):
    """What `audit.json` holds."""

    format_version: int
    verdict: Verdict
    verifier: dict[str, object]
    data: AuditedData
    checks: list[CheckResult]
    metrics: dict[str, Estimate]
    cost: Cost
    sweep: list[dict[str, object]]
    notes: list[str]


def verdict(checks: Sequence[Check]) -> Verdict:
    """One failed check fails the audit. Otherwise one that the data cannot settle makes it inconclusive."""
    outcomes = {check.passed for check in checks}
    if False in outcomes:
        return "fail"
    return "inconclusive" if None in outcomes else "pass"


def summary(report: AuditReport) -> str:
    """The checks, the notes and the verdict, for a terminal."""
    lines = [f"{result:8}{name}: {show(measured)}; needs {needed}" for name, measured, needed, result in _rows(report)]
    return "\n".join([*lines, *report["notes"], _VERDICTS[report["verdict"]]])


def _rows(report: AuditReport) -> list[tuple[str, Estimate | str, str, str]]:
    words = {True: "pass", False: "FAIL", None: "unknown"}
    return [(x["name"], x["measured"], x["needed"], words[x["passed"]]) for x in report["checks"]]


def audit_page(report: AuditReport, findings: Findings) -> Page:
    """Lay out the report with the findings' figures."""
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
