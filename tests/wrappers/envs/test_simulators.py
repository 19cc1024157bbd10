"""The real LIBERO and Fetch simulators."""

import gc
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence
from stable_baselines3.common.env_checker import check_env as check_for_sb3

from verifier_rl import ProgressReward
from verifier_rl.experiments.bench.robots import stock_twin
from verifier_rl.wrappers.envs import base
from verifier_rl.wrappers.envs.libero import IDLE
from verifier_rl.wrappers.envs.libero_tasks import find_task
from verifier_rl.wrappers.scripted import demonstrate

from support.fakes import Brightness


@pytest.fixture(scope="module")
def libero(libero_assets):
    with gym.make("verifier_rl/Libero-v0", suite="libero_90", task=48) as env:
        yield env


@pytest.fixture(scope="module")
def fetch():
    with gym.make("verifier_rl/Fetch-v0") as env:
        yield env


@pytest.fixture(params=["libero", "fetch"])
def env(request):
    return request.getfixturevalue(request.param)


@pytest.mark.filterwarnings("ignore:.*infinity")
def test_both_checkers_pass(env):
    check_env(env.unwrapped, skip_close_check=True)
    check_for_sb3(env.unwrapped)


def test_the_script_succeeds_and_that_ends_the_episode(env):
    flags = [info["is_success"] for *_, info in demonstrate(env, seed=0)]
    assert flags == [False] * (len(flags) - 1) + [True]


def test_a_seed_repeats_the_episode_and_leaves_the_global_generator_alone(env):
    def run():
        env.reset(seed=3)
        return [env.step(np.ones(env.action_space.shape)) for _ in range(4)], env.render()

    np.random.seed(0)
    assert data_equivalence(run(), run(), exact=True)
    assert np.random.random() == np.random.RandomState(0).random()


def test_frames_rendered_afterwards_equal_live_ones(env):
    wrapped = ProgressReward(gym.wrappers.TimeLimit(env, 3), Brightness())
    wrapped.reset(seed=1)
    live = [env.render()]
    for _ in range(3):
        *_, info = wrapped.step(np.ones(env.action_space.shape))
        live.append(env.render())
    np.testing.assert_array_equal(info["verifier_rl"].episode.rollout.frames, live)
    assert (live[0] != live[-1]).any()


def test_physics_state_and_pixels_equal_stock_libero(libero):
    ours = libero.unwrapped
    libero.reset(options={"init_state": 4})
    stock = stock_twin(ours)
    for action in np.random.default_rng(0).uniform(-1, 1, (8, 7)):
        want, *_ = stock.step(action)
        got, *_ = libero.step(action)
    np.testing.assert_array_equal(ours.inner.sim.get_state().flatten(), stock.get_sim_state())
    np.testing.assert_allclose(
        got["state"][[0, 1, 2, 6, 7]], [*want["robot0_eef_pos"], *want["robot0_gripper_qpos"]], atol=1e-3
    )
    want = stock.regenerate_obs_from_state(stock.get_sim_state())
    stock.close()
    for name in ("agentview", "robot0_eye_in_hand"):
        np.testing.assert_array_equal(ours.camera(name, 256), want[f"{name}_image"][::-1])


def test_two_envs_do_not_corrupt_each_others_frames(libero):
    libero.reset(seed=0)
    want = libero.render()
    for leave in (lambda env: env.close(), lambda env: None):
        other = gym.make("verifier_rl/Fetch-v0")
        other.reset(seed=0)
        other.render()
        np.testing.assert_array_equal(libero.render(), want)
        leave(other)
        del other
        gc.collect()
        np.testing.assert_array_equal(libero.render(), want)


def test_rendering_from_another_thread_is_refused(fetch):
    fetch.reset(seed=0)
    fetch.render()
    with ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError, match="same thread"):
        pool.submit(fetch.render).result()


def test_objects_are_at_rest_after_a_reset_and_the_horizon_truncates(libero):
    env = gym.wrappers.TimeLimit(libero, 2)
    first, _ = env.reset(seed=0)
    env.step(IDLE)
    second, _, terminated, truncated, _ = env.step(IDLE)
    np.testing.assert_allclose(first["objects"], second["objects"], atol=1e-4)
    assert (terminated, truncated) == (False, True)


def test_ctrl_c_gets_through_a_reset(libero, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    monkeypatch.setattr(libero.unwrapped.inner, "_reset_internal", interrupt)
    with pytest.raises(KeyboardInterrupt):
        libero.reset()


def test_fixtures_are_placed_by_the_seed_and_nothing_renders_unasked(libero_assets):
    with gym.make("verifier_rl/Libero-v0", suite="libero_goal", task="turn on the stove") as env:
        places = []
        for seed in (0, 1, 0):
            env.reset(seed=seed)
            env.step(IDLE)
            places.append(env.unwrapped.model.body_pos.copy())
        assert env.unwrapped._renderer is None
    assert (places[0] == places[2]).all()
    assert (places[0] != places[1]).any()


def test_tasks_are_found_by_index_or_name_in_every_suite():
    for suite in ("libero_spatial", "libero_object", "libero_goal", "libero_10", "libero_90"):
        task = find_task(suite, 9)
        assert task.bddl.is_file()
        assert find_task(suite, task.name).bddl == task.bddl
    assert find_task("libero_90", 48).instruction == "pick up the ketchup and put it in the basket"
    for suite, task, message in [
        ("libero90", 0, "'libero_90'"),
        ("libero_90", 90, "0 to 89"),
        ("libero_90", "turn on the stove", "Pass an index"),
    ]:
        with pytest.raises(ValueError, match=message):
            find_task(suite, task)


def test_a_missing_renderer_names_the_package(monkeypatch):
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    monkeypatch.setattr(base.ctypes.util, "find_library", lambda name: None)
    with pytest.raises(RuntimeError, match="apt-get install libegl1"):
        base.choose_renderer()


def test_a_fresh_process_renders_then_builds_an_optimiser_and_leaves_home_alone(libero_assets, tmp_path):
    script = (
        "import gymnasium, verifier_rl; env = gymnasium.make('verifier_rl/Libero-v0'); env.reset(); env.render()\n"
        "import torch; torch.optim.Adam([torch.zeros(1, requires_grad=True)]).step()"
    )
    variables = {name: value for name, value in os.environ.items() if name not in ("MUJOCO_GL", "PYOPENGL_PLATFORM")}
    done = subprocess.run(
        [sys.executable, "-c", script], env=variables | {"HOME": str(tmp_path)}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    assert not (tmp_path / ".libero").exists()


def test_fetch_steps_exactly_as_the_stock_env(fetch):
    _, actions, _ = zip(*demonstrate(fetch, seed=0, noise=0.1), strict=True)
    fetch.reset(seed=0)
    ours = [fetch.step(2 * action) for action in actions]
    fetch.reset(seed=0)
    for action, (observation, _, _, _, info) in zip(actions, ours, strict=True):
        raw, _, _, _, stock = fetch.unwrapped.inner.step(2 * action)
        hand = raw["observation"][:3]
        parts = [hand, raw["achieved_goal"] - hand, raw["desired_goal"] - hand, raw["observation"][9:11]]
        np.testing.assert_array_equal(observation["state"], np.concatenate(parts, dtype=np.float32))
        assert info["is_success"] == stock["is_success"]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_action_that_is_not_finite_is_refused(env, bad):
    env.reset(seed=0)
    with pytest.raises(ValueError, match="finite numbers"):
        env.unwrapped.step(np.full(env.action_space.shape, bad))


def test_objects_rest_where_mujoco_3_3_leaves_them(data, libero_assets):
    for name, reference in json.loads((data / "libero_rest_positions.json").read_text()).items():
        suite, task = name.split("/")
        with gym.make("verifier_rl/Libero-v0", suite=suite, task=int(task)) as env:
            assert env.unwrapped.object_names == reference["objects"]
            for index, want in enumerate(reference["positions"]):
                places = env.reset(seed=index, options={"init_state": index})[0]["objects"].reshape(-1, 3)
                distances = np.linalg.norm(places - want, axis=1)
                if name == "libero_spatial/5":  # MuJoCo 3.3 leaves the bowl askew on its ramekin.
                    bowl, ramekin = places[[0, 3]]
                    np.testing.assert_allclose(bowl - ramekin, [0, 0, 0.032], atol=0.003)
                    distances = distances[1:]
                assert distances.max() < 0.003


@pytest.mark.parametrize(("suite", "task"), [("libero_spatial", 5), ("libero_goal", 8), ("libero_90", 58)])
@pytest.mark.filterwarnings("error:.*still moves")
def test_nothing_moves_after_a_reset_even_if_it_began_far_above_the_table(libero_assets, suite, task):
    with gym.make("verifier_rl/Libero-v0", suite=suite, task=task) as env:
        env.unwrapped.task.init_states[49][12] += 0.4  # The first object's height.
        for index in (17, 33, 49):
            first, _ = env.reset(seed=index, options={"init_state": index})
            for _ in range(10):
                later, *_ = env.step(IDLE)
            np.testing.assert_allclose(first["objects"], later["objects"], atol=5e-4)


def test_mujoco_itself_is_unchanged_for_other_users(libero, fetch):
    import mujoco

    dense = np.zeros((libero.unwrapped.model.nv,) * 2)
    libero.reset()
    mujoco.mj_fullM(libero.unwrapped.model, libero.unwrapped.data, dense)
    assert (dense.diagonal() > 0).all()
    assert not issubclass(mujoco.mjtJoint, int)
    assert not hasattr(mujoco.MjData, "qM")


def test_integer_actions_are_the_same_as_floats(env):
    results = []
    for dtype in (int, np.float32):
        env.reset(seed=0)
        results.append(env.unwrapped.step(np.ones(env.action_space.shape, dtype))[0])
    assert data_equivalence(*results, exact=True)
