import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from verifier_rl import Rollout
from verifier_rl.rewards.progress.outcomes import refuse_unknown_outcomes, time_labels


def sliding(count, goal, noise=0):
    """A soft blob crosses the picture until frame `goal`, and then stands still."""
    places = np.interp(np.arange(count), [0, goal], [8, 56])
    blobs = 200 * np.exp(-(((np.arange(64) - places[:, None]) / 6) ** 2))
    frames = blobs[:, None, :, None] + np.random.default_rng(0).uniform(0, noise, (count, 16, 64, 3))
    return Rollout("slide", frames.astype(np.uint8))


@given(st.integers(4, 24), st.integers(0, 20))
def test_an_idle_tail_moves_the_goal_to_where_the_motion_ends(goal, noise):
    labels = time_labels(sliding(32, goal, noise))
    assert (labels[0], labels[goal], labels[goal // 2] < 0.7) == (0, 1, True)


@given(st.integers(2, 100), st.integers(0, 20))
def test_a_video_that_moves_to_its_end_is_labelled_over_all_of_it(count, noise):
    assert time_labels(sliding(count, count - 1, noise)) == pytest.approx(np.linspace(0, 1, count))


def test_unlabelled_rollouts_are_demonstrations_only_if_all_are_and_no_env_recorded_them():
    frames = sliding(2, 1).frames
    unlabelled = Rollout("slide", frames, name="b.mp4")
    refuse_unknown_outcomes([unlabelled] * 2)
    with pytest.raises(ValueError, match=r"these are not: b\.mp4"):
        refuse_unknown_outcomes([Rollout("slide", frames, False), unlabelled])
    with pytest.raises(ValueError, match=r"c\.npz\. Record them with `success=`"):
        refuse_unknown_outcomes([Rollout("slide", frames, env_rewards=np.zeros(1), name="c.npz")])
