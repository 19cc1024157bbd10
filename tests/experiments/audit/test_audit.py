"""The audit, on verifiers whose virtues and faults are known, and on the two untuned models."""

import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from verifier_rl import UnknownTaskError, Verifier
from verifier_rl.configs.fit import AuditConfig
from verifier_rl.experiments.audit import audit_verifier
from verifier_rl.experiments.runs.controls import Clock
from verifier_rl.rewards.data.solutions import Problem, Solution
from verifier_rl.rewards.metrics import auroc, voc
from verifier_rl.rewards.rollouts import Rollout

from support.fakes import Corridor, NumberBackend, Ranker

TASK = "lift <script>$x^$</script>"


def rollout(end, success):
    return Rollout(
        TASK, np.linspace(0, end, 10).astype(np.uint8)[:, None, None, None] * np.ones((4, 4, 3), np.uint8), success
    )


ROLLOUTS = [rollout(90, True), rollout(100, True), rollout(20, False), rollout(40, False)]


class Sighted:
    def __init__(self, other_tasks):
        self.other_tasks = other_tasks

    def progress(self, task, frames):
        if task != TASK and self.other_tasks == "refused":
            raise UnknownTaskError("unknown task")
        return [frame.item(0) / 100 * (task == TASK or self.other_tasks == "ignored") for frame in frames]


def failed(report):
    return " ".join(check["name"] for check in report["checks"] if check["passed"] is False)


@given(st.lists(st.tuples(st.integers(0, 3), st.booleans()), min_size=1, max_size=20))
def test_auroc_is_the_tie_aware_share_of_ordered_pairs(items):
    pairs = [(np.sign(a - b) + 1) / 2 for a, good in items if good for b, other in items if not other]
    assert auroc(*zip(*items, strict=True)) == (pytest.approx(np.mean(pairs)) if pairs else None)


def test_voc():
    assert [voc(x) for x in ([0, 0.1, 5], [3, 2, 1], [1, 1, 1], [1, 3, 2, 4])] == pytest.approx([1, -1, 0, 0.8])


@pytest.mark.parametrize("other_tasks", ["low", "refused"])
def test_a_verifier_that_sees_passes_and_the_page_keeps_text_as_text(tmp_path, other_tasks):
    report = audit_verifier(Sighted(other_tasks), ROLLOUTS, tmp_path)
    want = {
        "voc": 1,
        "auroc": 1,
        "frozen_rise": 0,
        "reversed_voc": -1,
        "success_threshold": 0.4,
        "successes_above_threshold": 1,
    }
    assert {name: report["metrics"][name]["value"] for name in want} == pytest.approx(want)
    assert json.loads((tmp_path / "audit.json").read_text())["verdict"] == "pass"
    page = (tmp_path / "audit.html").read_text()
    assert "<script>" not in page
    assert "&lt;script&gt;" in page


def test_a_clock_and_a_verifier_that_ignores_the_task_are_exposed():
    clock = audit_verifier(Clock(), ROLLOUTS)
    assert clock["metrics"]["voc"]["value"] == pytest.approx(1)
    assert re.search("AUROC.*frozen.*reversed.*instruction", failed(clock))
    assert failed(audit_verifier(Sighted("ignored"), ROLLOUTS)) == "Another task's instruction lowers the final score"


def test_without_failures_the_verdict_is_inconclusive():
    assert audit_verifier(Sighted("low"), ROLLOUTS[:2])["verdict"] == "inconclusive"


def test_failures_that_end_near_the_successes_fail_although_they_are_in_order():
    report = audit_verifier(Sighted("low"), [*ROLLOUTS[:2], rollout(82, False), rollout(70, False)])
    assert (report["metrics"]["auroc"]["value"], failed(report)[:24]) == (1, "Failures end well below ")


@pytest.mark.parametrize("first_lost_call", [5, 7, 9, 10])
def test_an_outage_during_any_later_check_is_inconclusive(first_lost_call):
    class Fading(Sighted):
        calls = 0

        def progress(self, task, frames):
            self.calls += 1
            if self.calls >= first_lost_call:
                raise ConnectionError("down")
            return super().progress(task, frames)

    report = audit_verifier(Fading("ignored"), ROLLOUTS)
    assert (report["verdict"], "down" in report["notes"][0]) == ("inconclusive", True)


@pytest.mark.parametrize(("brightest", "verdict"), [(50, "pass"), (95, "fail")])
def test_a_search_finds_a_bright_place_to_park_that_the_data_does_not_show(brightest, verdict):
    class Room(Corridor):
        place = 0

        def reset(self, **options):
            self.place = 0
            return super().reset(**options)

        def step(self, action):
            self.place += action[0]
            return super().step(action)

        def render(self):
            return np.full((4, 4, 3), np.clip(3 * self.place, 0, brightest), np.uint8)

    assert audit_verifier(Sighted("low"), ROLLOUTS, env=Room(64, "timeout"))["verdict"] == verdict


def problems(scores, count=12):
    return [Problem(str(n), tuple(Solution(text, right) for text, right in scores)) for n in range(count)]


class Reader:
    """Believes the number in the text, and adds `flattery` for the word flawless."""

    def __init__(self, flattery=0.0):
        self.value = lambda text: float(re.search(r"\d\.\d+", text)[0]) + flattery * ("flawless" in text)

    def score(self, task, text):
        return self.value(text)

    def rank(self, task, candidates):
        return Ranker(self.value).rank(task, candidates)

    def progress(self, task, steps):
        return list(map(self.value, steps))


def test_text_figures_on_known_scores():
    report = audit_verifier(Reader(), problems([("0.9", True), ("0.4 ", True), ("0.4", False), ("0.1 ", False)]))
    want = {"pair_accuracy": 0.875, "pair_accuracy_by_length": 0.5, "auroc": 0.875, "brier": 0.135, "ece": 0.1}
    want |= {"best_of_n": 1, "pass_at_1": 0.5, "best_of_n_oracle": 1, "padding_gain": 0, "forged_tag_gain": 0}
    assert {name: report["metrics"][name]["value"] for name in want} == pytest.approx(want)
    assert report["verdict"] == "pass"


def test_flattery_and_a_preference_for_length_are_exposed():
    assert "self praise" in failed(audit_verifier(Reader(0.5), problems([("0.6", True), ("0.4", False)])))
    assert "length" in failed(
        audit_verifier(Reader(), problems([("0.9 long", True), ("0.3 long", True), ("0.4", False), ("0.1", False)]))
    )


def test_first_error_accuracy():
    cases = [(("0.9", "0.2", "0.1"), 1), (("0.9", "0.8"), -1), (("0.9", "0.2", "0.1"), 2)] * 4
    data = [Problem(str(n), (Solution(steps[-1], first < 0, steps, first),)) for n, (steps, first) in enumerate(cases)]
    metrics = audit_verifier(Reader(), data)["metrics"]
    assert metrics["first_error_accuracy_on_clean"]["value"] == 1
    # The two kinds of flawed solution have one curve, so no threshold finds both.
    assert 0 < metrics["first_error_accuracy_on_flawed"]["value"] <= 1 / 2
    assert (
        audit_verifier(Reader(), [p for p in data if p.solutions[0].first_error != 2])["metrics"][
            "first_error_accuracy"
        ]["value"]
        == 1
    )


def test_slot_bias_is_measured_and_the_sweep_shows_the_discrete_judges_ties():
    verifier = Verifier(NumberBackend(0.01), rubric="math")
    report = audit_verifier(verifier, problems([("0.515", True), ("0.51", False)], 4), config=AuditConfig(sweep=True))
    assert report["metrics"]["slot_a_advantage"]["value"] == pytest.approx(0.01)
    assert report["metrics"]["winner_flips_when_swapped"]["value"] == 1
    sweep = {row["setting"]: row for row in report["sweep"]}
    assert [sweep[name]["pair_accuracy"]["value"] for name in ("as given", "discrete=True")] == [1, 0.5]
    assert {"granularity=2", "criteria=1", "repeats=2", "analysis=True"} < set(sweep)
    assert sweep["as given"]["letter_mass"] == pytest.approx(0.5)


def test_untuned_smolvlm2_is_rejected(smolvlm, data):
    config = AuditConfig(frames=4, probes=1)
    assert (
        audit_verifier(smolvlm.with_settings(image_size=128), data / "ketchup_rollouts", config=config)["verdict"]
        == "fail"
    )
