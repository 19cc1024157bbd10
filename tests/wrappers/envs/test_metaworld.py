import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from verifier_rl import ProgressReward
from verifier_rl.wrappers.chunks import HeldActions
from verifier_rl.wrappers.envs.metaworld_tasks import INSTRUCTIONS
from verifier_rl.wrappers.scripted import demonstrate, scripted_rollouts

from support.fakes import Brightness


def make(task="drawer-open", **settings):
    return gym.make("verifier_rl/MetaWorld-v0", task=task, image_size=64, **settings)


def test_every_task_of_meta_world_has_an_instruction_and_others_are_refused():
    with pytest.raises(ValueError, match="Did you mean 'drawer-open'"):
        make("drawer-open-v3")
    with make() as env, pytest.warns(UserWarning, match="infinity"):
        check_env(env.unwrapped)
    from metaworld.env_dict import ALL_V3_ENVIRONMENTS

    assert {f"{task}-v3" for task in INSTRUCTIONS} == set(ALL_V3_ENVIRONMENTS)


@pytest.mark.parametrize("task", INSTRUCTIONS)
def test_a_seed_gives_one_episode_whatever_came_before_and_the_expert_can_solve_it(task):
    with make(task) as env:
        first = list(demonstrate(env, 0))
        others = [list(demonstrate(env, seed)) for seed in (1, 2)]
        again = list(demonstrate(env, 0))
    np.testing.assert_allclose([step[0] for step in again], [step[0] for step in first], atol=1e-6)
    assert not np.allclose(first[0][0], others[0][0][0])
    assert any(episode[-1][2]["is_success"] for episode in [first, *others])


@pytest.mark.parametrize("task", ["pick-place", "sweep-into"])
def test_a_grasp_is_seen_when_meta_world_sees_one(task):
    with make(task) as env:
        inner, seen = env.unwrapped.inner, set()
        for _ in demonstrate(env, 0):
            geom = inner._get_id_main_object()
            seen.add((inner.touching_object(geom), bool(type(inner).touching_object(inner, geom))))
    assert seen == {(False, False), (True, True)}


def test_rewound_frames_equal_live_ones_and_a_held_action_costs_one():
    with ProgressReward(HeldActions(make(max_episode_steps=8, vary=True), 4), Brightness()) as env:
        env.reset(seed=3)
        live, rewards = [env.render()], []
        for _ in range(2):
            _, reward, _, truncated, info = env.step(np.array([1, 0, -1, 0]))
            live.append(env.render())
            rewards.append(reward)
    np.testing.assert_array_equal(info["verifier_rl"].episode.rollout.frames, live)
    assert (rewards, truncated, np.array_equal(live[0], live[2])) == ([-1, -1], True, False)


def test_vary_changes_the_picture_and_not_the_state():
    with make() as plain, make(vary=True) as varied:
        np.testing.assert_array_equal(plain.reset(seed=0)[0], varied.reset(seed=0)[0])
        picture = varied.render()
        assert np.abs(picture.astype(int) - plain.render()).mean() > 5
        varied.reset(seed=1)
        varied.reset(seed=0)
        np.testing.assert_array_equal(varied.render(), picture)


def test_faults_fail_and_the_rest_succeed():
    with make(max_episode_steps=160) as env:
        rollouts = scripted_rollouts(env, 6, 0, 2)
    assert [rollout.success for rollout in rollouts] == [True, True, False, True, True, False]
