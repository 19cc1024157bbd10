"""RelabelingReplayBuffer under the real trainers. In the corridor, each reward is a known function of its state."""

import os
import threading
import weakref

import numpy as np
import pytest
import torch
from sb3_contrib import TQC
from stable_baselines3 import SAC, TD3
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

from verifier_rl import ProgressReward, RelabelingReplayBuffer, VerifierError

from support.fakes import Brightness, Corridor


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
    torch.testing.assert_close(batch.rewards, torch.where(batch.dones == 1, 1.0, after / 100 - 1))


@pytest.mark.parametrize("algorithm", [SAC, TD3, TQC])
@pytest.mark.parametrize("keyed", [False, True])
def test_trainers_learn_from_before_the_first_episode_ends(algorithm, keyed):
    model = trainer(corridors(Brightness(), [12], keyed=keyed), algorithm, learning_starts=3).learn(30)
    model.replay_buffer.flush()
    assert model.replay_buffer.size() == 24
    assert model.replay_buffer.env_rewards[:24, 0].tolist() == ([0] * 11 + [1]) * 2
    assert all(weight.isfinite().all() for weight in model.policy.parameters())
    assert_right(model.replay_buffer)


@pytest.mark.parametrize("ending", ["success", "timeout"])
def test_wrap_around_one_step_episodes_and_episodes_longer_than_the_buffer(ending):
    model = trainer(corridors(Brightness(), [1, 7, 40], ending=ending), buffer_size=25)
    for _ in range(12):
        model.learn(21, reset_num_timesteps=False).replay_buffer.flush()
        assert_right(model.replay_buffer)
    assert model.replay_buffer.sample(400).dones.any() == (ending == "success")


class Here(Brightness):
    def __init__(self):
        super().__init__()
        self.home = os.getpid()

    def progress(self, task, frames):
        assert os.getpid() == self.home
        return super().progress(task, frames)


def test_one_verifier_in_the_main_process_serves_worker_envs():
    env = corridors(Here(), [3, 8], SubprocVecEnv)
    buffer = trainer(env).learn(48).replay_buffer
    env.close()
    buffer.flush()
    assert buffer.queue.scored == buffer.queue._judge.verifier.calls == 11
    assert_right(buffer)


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


def test_n_step_returns_stop_at_the_episodes_end():
    buffer = (
        trainer(corridors(Brightness(), [4], keyed=True), buffer={"n_steps": 3, "gamma": 0.5}).learn(4).replay_buffer
    )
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


def test_a_step_that_a_callback_drops_shifts_no_reward():
    model = trainer(corridors(Brightness(), [8]))
    model.learn(20, lambda scope, _: model.num_timesteps != 3).learn(13, reset_num_timesteps=False)
    model.replay_buffer.flush()
    assert model.replay_buffer.size() == 15
    assert_right(model.replay_buffer)


@pytest.mark.parametrize(("bad_calls", "imputed"), [({2}, 0), ({1, 2, 3}, 1), ({3, 4, 5}, 1)])
def test_a_failure_is_retried_and_is_neither_a_bonus_nor_a_penalty(bad_calls, imputed):
    env = corridors(Brightness(fails=bad_calls.__contains__))
    buffer = trainer(env, buffer={"repeatable": True}).learn(25).replay_buffer
    assert (buffer.size(), buffer.queue.imputed, buffer.queue.retries) == (25, imputed, min(2, len(bad_calls)))
    assert_right(buffer)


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
