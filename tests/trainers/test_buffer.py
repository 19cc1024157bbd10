"""RelabelingReplayBuffer under the real trainers. In the corridor, each reward is a known function of its state."""

import gc
import pickle
import subprocess
import sys
import threading
import weakref
from contextlib import closing
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sb3_contrib import TQC
from stable_baselines3 import SAC, TD3
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

from verifier_rl import ProgressReward, RelabelingReplayBuffer, Verifier, VerifierError

from support.fakes import Brightness, Corridor
from support.mock_server import MockServer


def corridors(verifier, lengths=(5,), kind=DummyVecEnv, **settings):
    return kind([lambda n=n: ProgressReward(Corridor(n, **settings), verifier) for n in lengths])


def trainer(env, algorithm=SAC, buffer=None, **settings):
    policy = "MultiInputPolicy" if hasattr(env.observation_space, "spaces") else "MlpPolicy"
    settings = {"buffer_size": 500, "learning_starts": 10**6, "batch_size": 8, "seed": 0} | settings
    return algorithm(
        policy,
        env,
        replay_buffer_class=RelabelingReplayBuffer,
        replay_buffer_kwargs=buffer,
        policy_kwargs={"net_arch": [8]},
        **settings,
    )


def assert_right(buffer):
    batch = buffer.sample(400)
    after = batch.next_observations["x"] if isinstance(batch.next_observations, dict) else batch.next_observations
    assert len(after) == 400
    before = batch.observations["x"] if isinstance(batch.observations, dict) else batch.observations
    assert (after == before + 1).all()
    torch.testing.assert_close(batch.rewards, torch.where(batch.dones == 1, 1.0, after / 100 - 1))


@pytest.mark.parametrize("algorithm", [SAC, TD3, TQC])
@pytest.mark.parametrize("keyed", [False, True])
def test_no_update_comes_before_the_first_episode_is_scored(algorithm, keyed):
    model = trainer(corridors(Brightness(), [12], keyed=keyed), algorithm, learning_starts=3).learn(30)
    model.replay_buffer.flush()
    assert model.replay_buffer.size() == 24
    assert model.replay_buffer.env_rewards[:24, 0].tolist() == ([0] * 11 + [1]) * 2
    assert model._n_updates == 19, "one update for each step from the first episode's last"
    assert_right(model.replay_buffer)


@pytest.mark.parametrize("ending", ["success", "timeout"])
def test_wrap_around_one_step_episodes_and_episodes_longer_than_the_buffer(ending):
    model = trainer(corridors(Brightness(), [1, 7, 40], ending=ending), buffer_size=25)
    for _ in range(12):
        model.learn(21, reset_num_timesteps=False).replay_buffer.flush()
        assert_right(model.replay_buffer)
    assert model.replay_buffer.sample(400).dones.any() == (ending == "success")


class Heavy(Brightness):
    def __init__(self):
        super().__init__()
        self.weights, self.blind = bytes(2_000_000), False

    def progress(self, task, frames):
        return [1.0] * len(frames) if self.blind else super().progress(task, frames)


@pytest.mark.parametrize("start", ["fork", "forkserver"])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_send_only_data_and_the_users_own_verifier_object_scores_it(start):
    verifier, sizes = Heavy(), []
    with closing(corridors(verifier, [3, 8], partial(SubprocVecEnv, start_method=start))) as env:
        model = trainer(env, buffer={"repeatable": True})
        model.learn(48, lambda scope, _: sizes.append(len(pickle.dumps(scope["infos"]))) or True)
        assert (model.replay_buffer.queue.scored, verifier.calls) == (11, 11)
        assert_right(model.replay_buffer)
        verifier.blind = True
        model.learn(48, reset_num_timesteps=False)
    assert set(model.replay_buffer.rewards[48:96, 0].tolist()) == {0, 1}
    assert max(sizes) < 10_000


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_verifier_that_workers_built_crosses_once_and_one_built_in_a_function_keeps_its_key():
    with closing(SubprocVecEnv([lambda: ProgressReward(Corridor(), Brightness())] * 2, "fork")) as env:
        buffer = trainer(env, buffer={"repeatable": True}).learn(20).replay_buffer
        first, second = env.get_attr("reward_spec")
    assert (first.verifier is second.verifier, first.verifier.calls, buffer.size()) == (True, 4, 20)

    server = MockServer()
    server.key = "secret"
    with closing(corridors(Verifier("judge", base_url=server.url, api_key="secret"), [3], SubprocVecEnv)) as env:
        gc.collect()
        assert trainer(env, buffer={"repeatable": True}).learn(3).replay_buffer.queue.scored == 1
    server.stop()


def test_training_goes_on_while_the_verifier_works_and_the_backlog_is_one_batch():
    gate, sizes = threading.Event(), []

    class Slow(Brightness):
        def progress(self, task, frames):
            return super().progress(task, frames)

        def progress_many(self, attempts):
            gate.wait(30)
            sizes.append(len(attempts))
            return [self.progress(*attempt) for attempt in attempts]

    buffer = trainer(corridors(Slow())).learn(50).replay_buffer
    assert (buffer.size(), buffer.queue.pending) == (0, 10)
    gate.set()
    buffer.flush()
    assert (buffer.size(), sizes) == (50, [1, 9])


def test_the_queue_is_bounded_and_scored_frames_are_dropped():
    model, frames, most = trainer(corridors(Brightness(), [2]), buffer={"max_pending": 3}), [], []

    def watch(scope, _):
        most.append(model.replay_buffer.queue.pending)
        if episode := scope["infos"][0]["verifier_rl"].episode:
            frames.append(weakref.ref(episode.rollout.frames))
        return True

    model.learn(200, watch).replay_buffer.flush()
    assert max(most) <= 3
    assert sum(frame() is not None for frame in frames) <= 1


def test_the_repeatable_mode_gives_the_same_buffer_for_the_same_seed():
    def actions():
        model = trainer(corridors(Brightness(), [3, 5]), buffer={"repeatable": True}, learning_starts=4)
        return model.learn(40).replay_buffer.actions

    np.testing.assert_array_equal(actions(), actions())


@pytest.mark.filterwarnings("error:.*n_steps")
@pytest.mark.parametrize("settings", [{"n_steps": 3}, {"buffer": {"n_steps": 3, "gamma": 0.5}}])
def test_n_step_returns_stop_at_the_episodes_end(settings):
    buffer = trainer(corridors(Brightness(), [4], keyed=True), gamma=0.5, **settings).learn(4).replay_buffer
    batch = buffer.sample(100)
    columns = [batch.observations["x"], batch.next_observations["x"], batch.rewards, batch.discounts, batch.dones]
    want = [[0, 3, -1.7225, 0.125, 0], [1, 4, -1.215, 0.125, 1], [2, 4, -0.47, 0.25, 1], [3, 4, 1, 0.5, 1]]
    np.testing.assert_allclose(torch.cat(columns, 1).unique(dim=0), want, rtol=1e-6)


def test_vecnormalize_scales_by_the_relabelled_returns():
    env = VecNormalize(corridors(Brightness(), [20], ending="timeout"))
    buffer = trainer(env).learn(100).replay_buffer
    buffer.flush()
    assert_right(buffer)
    assert buffer.sample(400, env).rewards.abs().max() < 1


def test_a_second_learn_scores_the_episode_that_it_cut_short():
    buffer = trainer(corridors(Brightness())).learn(8).learn(5).replay_buffer
    buffer.flush()
    assert (buffer.size(), buffer.queue.scored, buffer.queue.imputed) == (13, 3, 0)
    assert_right(buffer)


@pytest.mark.parametrize("stop", [3, 8])
def test_the_step_at_which_a_callback_stops_is_stored(stop):
    model = trainer(corridors(Brightness(), [8]))
    model.learn(20, lambda scope, _: model.num_timesteps != stop).learn(16 - stop, reset_num_timesteps=False)
    model.replay_buffer.flush()
    assert (model.replay_buffer.size(), model.replay_buffer.queue.imputed) == (16, 0)
    assert_right(model.replay_buffer)


def test_an_error_in_mid_step_leaves_no_stale_observation():
    model = trainer(corridors(Brightness(), [8]))
    with pytest.raises(ZeroDivisionError):
        model.learn(20, lambda scope, _: bool(1 / (model.num_timesteps - 3)))
    model.learn(8, reset_num_timesteps=False).replay_buffer.flush()
    assert (model.replay_buffer.size(), model.replay_buffer.queue.imputed) == (10, 0)
    assert_right(model.replay_buffer)


@pytest.mark.parametrize("bad_calls", [{2}, {1, 2, 3}, {3, 4, 5}, set(range(2, 8))])
def test_the_episodes_of_a_short_outage_are_scored_after_it(bad_calls):
    env = corridors(Brightness(fails=bad_calls.__contains__))
    buffer = trainer(env, buffer={"repeatable": True}).learn(25).replay_buffer
    assert (buffer.size(), buffer.queue.scored, buffer.queue.imputed) == (25, 5, 0)
    assert_right(buffer)


def test_an_episode_that_alone_can_never_be_read_is_neither_a_bonus_nor_a_penalty():
    class Picky(Brightness):
        def progress(self, task, frames):
            if task == "mumble":
                raise VerifierError("no letter")
            return super().progress(task, frames)

    model = trainer(corridors(Picky()), buffer={"repeatable": True}).learn(5)
    for instruction, steps in [("mumble", 5), ("walk", 15)]:
        model.env.envs[0].unwrapped.instruction = instruction
        model.learn(steps, reset_num_timesteps=False)
    assert (model.replay_buffer.size(), model.replay_buffer.queue.imputed) == (25, 1)
    assert_right(model.replay_buffer)


@pytest.mark.parametrize("repeatable", [True, False])
@pytest.mark.parametrize("learning_starts", [4, 10**6])
def test_an_outage_stops_training_once_and_every_episode_is_scored_afterwards(repeatable, learning_starts):
    verifier = Brightness()
    model = trainer(corridors(verifier, [4, 6]), buffer={"repeatable": repeatable}, learning_starts=learning_starts)
    model.learn(24).replay_buffer.flush()
    verifier.fails = bool
    with pytest.raises(VerifierError, match="the server is down"):
        model.learn(1000, reset_num_timesteps=False)
    verifier.fails = None
    model.learn(48 - model.num_timesteps % 24, reset_num_timesteps=False).replay_buffer.flush()
    queue = model.replay_buffer.queue
    assert (queue.scored, queue.imputed, queue.pending) == (model.num_timesteps // 24 * 5, 0, 0)
    assert_right(model.replay_buffer)


@pytest.mark.parametrize("bug", [TypeError, AttributeError, KeyError, ZeroDivisionError])
def test_a_bug_in_the_verifier_is_raised_as_it_is_and_loses_nothing(bug):
    def buggy(call):
        raise bug("a slip")

    verifier = Brightness(fails=buggy)
    model = trainer(corridors(verifier), buffer={"repeatable": True})
    with pytest.raises(bug, match="a slip"):
        model.learn(50)
    assert verifier.calls == 1
    verifier.fails = None
    assert model.learn(5, reset_num_timesteps=False).replay_buffer.size() == 10


@pytest.mark.parametrize(("good_calls", "failures"), [(0, 3), (2, 8)])
def test_lasting_failure_stops_the_run_and_a_resume_loses_nothing(tmp_path, good_calls, failures):
    model = trainer(corridors(Brightness(fails=lambda call: call > good_calls)), buffer={"repeatable": True})
    with pytest.raises(VerifierError, match=f"failed on {failures} of .*the server is down"):
        model.learn(500)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    model = SAC.load(tmp_path / "model", corridors(Brightness()))
    model.load_replay_buffer(tmp_path / "buffer")
    buffer = model.learn(5, reset_num_timesteps=False).replay_buffer
    assert (buffer.size(), buffer.queue.imputed) == (5 * (good_calls + failures + 1), 0)
    assert_right(buffer)


def test_the_episode_that_was_running_at_a_save_keeps_its_transitions(tmp_path):
    trainer(corridors(Brightness())).learn(8).save_replay_buffer(tmp_path / "buffer")
    model = trainer(corridors(Brightness()))
    model.load_replay_buffer(tmp_path / "buffer")
    model.learn(5).replay_buffer.flush()
    assert (model.replay_buffer.size(), model.replay_buffer.queue.imputed) == (13, 1)


def test_health_puts_true_success_beside_the_score():
    verifier = Brightness()
    env = DummyVecEnv(
        [lambda n=n, e=e: ProgressReward(Corridor(n, e), verifier) for n, e in [(8, "success"), (4, "timeout")]]
    )
    health = trainer(env, buffer={"repeatable": True}).learn(16).replay_buffer.queue.health()
    want = {"success": 1 / 3, "final_score": 0.16 / 3, "auroc": 1, "voc": 1, "scored": 3}
    assert {name: health[name] for name in want} == pytest.approx(want)


def test_all_episodes_count_towards_true_success_when_only_successes_are_scored():
    verifier, endings = Brightness(), ["success", *["timeout"] * 4]
    env = DummyVecEnv([lambda e=e: ProgressReward(Corridor(5, e), verifier, form="paper") for e in endings])
    assert trainer(env, buffer={"repeatable": True}).learn(50).replay_buffer.queue.health()["success"] == 0.2


@pytest.mark.parametrize("gamma", [0.9, 0.999])
def test_giving_up_costs_what_staying_would_under_the_trainers_discount(gamma):
    model = trainer(corridors(Brightness(), ending="failure"), buffer={"repeatable": True}, gamma=gamma).learn(5)
    assert model.replay_buffer.rewards[4, 0] == pytest.approx(-0.95 / (1 - gamma))

    env = ProgressReward(Corridor(ending="failure"), Brightness(), gamma=0.5)
    with pytest.warns(UserWarning, match=f"trainer's gamma of {gamma}, not with 0.5"):
        other = trainer(env, buffer={"repeatable": True}, gamma=gamma).learn(5)
    np.testing.assert_array_equal(other.replay_buffer.rewards, model.replay_buffer.rewards)


class Subclass(RelabelingReplayBuffer):
    def sample(self, batch_size, env=None):
        return super().sample(batch_size, env)


@pytest.mark.parametrize("keyed", [False, True])
def test_a_subclass_trains_tqc_and_is_saved(keyed):
    env, policy = corridors(Brightness(), [12], keyed=keyed), "MultiInputPolicy" if keyed else "MlpPolicy"
    model = TQC(policy, env, learning_starts=3, batch_size=8, buffer_size=50, replay_buffer_class=Subclass).learn(11)
    assert model._n_updates == 0
    loaded = pickle.loads(pickle.dumps(model.learn(2, reset_num_timesteps=False).replay_buffer))
    assert (model._n_updates, isinstance(loaded, Subclass)) == (2, True)
    assert_right(loaded)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("keyed", [False, True])
def test_a_number_that_is_not_finite_is_named(bad, keyed):
    def spoil(value):
        return {"x": value["x"] + bad} if isinstance(value, dict) else value + bad

    def wrapped():
        return ProgressReward(Corridor(keyed=keyed), Brightness())

    for env, name in [
        (gym.wrappers.TransformObservation(wrapped(), spoil, None), "observation"),
        (gym.wrappers.TransformReward(wrapped(), spoil), "reward"),
        (ProgressReward(Corridor(step_reward=bad), Brightness()), "reward"),
    ]:
        with pytest.raises(ValueError, match=f"{name}.*{bad}"):
            trainer(env).learn(5)


@given(st.lists(st.integers(1, 12), min_size=1, max_size=3), st.integers(1, 4), st.integers(5, 40))
@settings(max_examples=25)
def test_each_episode_keeps_its_place_so_that_it_can_get_new_rewards(lengths, n_steps, size):
    env = corridors(Brightness(), lengths, ending="timeout")
    buffer = trainer(env, buffer_size=size, n_steps=n_steps, gamma=0.5).learn(24 * len(lengths)).replay_buffer
    buffer.flush()
    assert sorted(row for episode in buffer.episodes for row in buffer.rows(episode)) == list(range(buffer.size()))
    for episode in buffer.episodes:
        rows = buffer.rows(episode)
        steps = episode.first_step + np.arange(episode.length)[-len(rows) :]
        np.testing.assert_array_equal(buffer.observations[rows].ravel(), steps)
        buffer.set_bonuses(rows, steps + 1.0)
        want = [sum(0.5**k * (s + k + 1) for k in range(n_steps) if s + k <= steps[-1]) for s in steps]
        np.testing.assert_allclose(buffer.rewards[rows, 0], want)


def test_close_ends_the_scoring_thread_and_loses_nothing():
    gate = threading.Event()
    before = set(threading.enumerate())
    buffer = trainer(corridors(Brightness(fails=lambda call: not gate.wait(30)))).learn(10).replay_buffer
    [thread] = [thread for thread in set(threading.enumerate()) - before if "verifier" in thread.name]
    buffer.close()
    gate.set()
    thread.join(30)
    assert (thread.is_alive(), buffer.queue.pending) == (False, 2)
    buffer.flush()
    assert buffer.size() == 10


def test_a_process_exits_while_its_verifier_hangs():
    script = (
        "import time; from stable_baselines3 import SAC; from support.fakes import Brightness, Corridor\n"
        "from verifier_rl import ProgressReward, RelabelingReplayBuffer\n"
        "env = ProgressReward(Corridor(), Brightness(fails=lambda call: time.sleep(3600)))\n"
        "SAC('MlpPolicy', env, replay_buffer_class=RelabelingReplayBuffer).learn(10)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], check=True, timeout=300)
