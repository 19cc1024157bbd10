import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from verifier_rl.configs.shaping import ShapingConfig
from verifier_rl.rewards.progress.shaping import shaping_bonus

unit = st.floats(0, 1)
curves = st.lists(unit, min_size=1, max_size=12)
configs = st.builds(ShapingConfig, weight=st.floats(0, 20), gamma=st.floats(0.8, 0.995))


def discounted(rewards, gamma):
    return float(rewards @ gamma ** np.arange(len(rewards)))


@given(curves, curves, unit, unit, configs, st.sampled_from([-1.0, 0.0]))
def test_finishing_sooner_always_beats_lingering(start, lingering, end_now, end_later, config, step_reward):
    def value(progress):
        rewards = step_reward + shaping_bonus(np.array(progress), config, terminated=True, success=True)
        rewards[-1] += 1
        return discounted(rewards, config.gamma)

    assert value([*start, end_now]) > value([*start, *lingering, end_later])


@given(curves, unit, curves, configs)
def test_ending_in_failure_never_beats_carrying_on(start, here, gains, config):
    def value(progress, terminated):
        return discounted(shaping_bonus(np.array(progress), config, terminated, False), config.gamma)

    ending = value([*start, here], True)
    assert ending == pytest.approx(value([*start] + [here] * 6000, False), abs=1e-6)
    assert ending <= value([*start, here, *(here + (1 - here) * gain for gain in gains), here], True) + 1e-9


@given(curves, unit, st.floats(0.5, 1))
def test_potential_shaping_sums_to_a_constant(start, end, gamma):
    bonus = shaping_bonus(np.array([*start, end]), ShapingConfig(2, "potential", gamma), True, True)
    assert discounted(bonus, gamma) == pytest.approx(-2 * start[0], abs=1e-9)


@pytest.mark.parametrize(
    ("form", "success", "want"),
    [("paper", True, [1, 1.5]), ("paper", False, [0, 0]), ("paper-all", False, [1, 1.5]), ("cost", False, [-1, -0.5])],
)
def test_each_form_at_a_time_out(form, success, want):
    assert shaping_bonus(np.array([0, 0.5, 0.75]), ShapingConfig(2, form), False, success).tolist() == want
