import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from verifier_rl.experiments.compare.efficiency import Curves, efficiency, efficiency_at_least, passed_through

STEPS = np.linspace(0, 100, 21)
TARGETS = [0.2, 0.4, 0.6]


def lines(*speeds, ceiling=np.inf, overhead=0):
    return Curves(STEPS, np.minimum(np.outer(speeds, STEPS / 100), ceiling), overhead)


@given(st.floats(0.7, 5))
def test_curves_of_a_known_ratio(speed):
    ratio, interval, used = efficiency(lines(1), lines(speed), TARGETS)
    assert (ratio, interval, used) == (pytest.approx(speed), None, TARGETS)


def test_the_interval_is_over_seeds():
    assert efficiency(lines(1, 1, 1), lines(2, 2, 2), TARGETS)[1] == pytest.approx([2, 2])
    ratio, (low, high), _ = efficiency(lines(0.8, 1, 1.2), lines(1, 2, 3), TARGETS)
    assert 1 < low < ratio == pytest.approx(2)
    assert 2 < high < 3.75


def test_a_target_that_is_never_reached_is_never_filled_in_and_fitting_is_paid_for():
    assert efficiency(lines(1), lines(2, ceiling=0.5), TARGETS) == (pytest.approx(2), None, [0.2, 0.4])
    assert efficiency(lines(1, ceiling=0.1), lines(2), TARGETS) == (None, None, [])
    assert efficiency(lines(1), lines(2, overhead=10), [0.2])[0] == pytest.approx(1)
    assert passed_through(lines(0.6), 2) == pytest.approx([0.2, 0.4])


def test_at_least_counts_a_baselines_miss_at_its_budget_and_an_arms_miss_as_zero():
    assert efficiency_at_least(lines(1, ceiling=0.1), lines(2), TARGETS)[0] == pytest.approx(np.mean([10, 5, 10 / 3]))
    assert efficiency_at_least(lines(1), lines(2, ceiling=0.5), TARGETS)[0] == pytest.approx(4 / 3)
    assert efficiency_at_least(lines(0, 0), lines(0, 0), TARGETS) == (0, [0, 0])


def test_a_baseline_equals_itself_even_where_it_misses_a_target():
    baseline = lines(1, ceiling=0.5)
    assert efficiency_at_least(baseline, baseline, TARGETS) == (1, None)
