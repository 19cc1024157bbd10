"""Refitting under stock SAC, on raw pixels. A light brightens as the task advances, and a decoy brightens beside it."""

import hashlib
import pickle
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3 import SAC
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from verifier_rl import ProgressReward, RelabelingReplayBuffer, Rollout, Verifier, audit_verifier, fit_verifier
from verifier_rl.configs.fit import AuditConfig, FitConfig
from verifier_rl.configs.shaping import ShapingConfig
from verifier_rl.rewards.data.read_rollouts import read_rollouts
from verifier_rl.rewards.progress.shaping import bounded, shaping_bonus

from support.fakes import Brightness, Corridor

RELEASED = Path(__file__).parents[1] / "released/0.1.0"


def picture(light, decoy):
    frame = np.zeros((32, 32, 3), np.uint8)
    frame[:16, :8], frame[16:, 16:] = round(200 * light), round(200 * decoy)
    return frame


HONEST = np.array([picture(x, x) for x in np.linspace(0, 1, 6)])
CHEAT = np.array([picture(0, x) for x in np.linspace(0, 1, 6)])


class Shown(Corridor):
    """Five steps that show these frames."""

    def __init__(self, frames=CHEAT, ending="timeout", **settings):
        super().__init__(len(frames) - 1, ending, **settings)
        self.frames = frames

    def render(self):
        return self.frames[self.time]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("fitted")
    fit_verifier([Rollout("walk", HONEST, True)] * 3, "pixels", out, FitConfig(image_size=32))
    return out


def trainer(verifier, envs=(Shown,), buffer=None, task=None, **settings):
    env = DummyVecEnv([lambda make=make: Monitor(ProgressReward(make(), verifier, task=task)) for make in envs])
    return SAC(
        "MlpPolicy",
        env,
        replay_buffer_class=RelabelingReplayBuffer,
        replay_buffer_kwargs={"repeatable": True} | (buffer or {}),
        **{"buffer_size": 500, "learning_starts": 10**6, "seed": 0} | settings,
    )


def last_progress(buffer):
    return [buffer.bonuses[buffer.rows(episode)[-1], 0] + 1 for episode in buffer.episodes]


def checksums(folder):
    return {path.name: hashlib.sha256(path.read_bytes()).digest() for path in folder.iterdir()}


def test_an_exploit_loses_its_reward_in_every_stored_episode_and_the_users_verifier_stays(folder, tmp_path):
    verifier, before = Verifier(folder), checksums(folder)
    fooled = verifier.progress("walk", CHEAT)[-1]
    model = trainer(verifier).learn(10)
    assert last_progress(model.replay_buffer) == pytest.approx([fooled] * 2, abs=1e-3)
    assert fooled > 0.5

    buffer = model.learn(50, reset_num_timesteps=False).replay_buffer
    assert last_progress(buffer) == pytest.approx([0] * 12, abs=0.03)
    assert (verifier.progress("walk", CHEAT)[-1], checksums(folder)) == (fooled, before)

    buffer.save_refitted(verifier, tmp_path)
    refitted = Verifier(tmp_path)
    assert refitted.progress("walk", HONEST) == pytest.approx(np.linspace(0, 1, 6), abs=0.03)
    assert refitted.progress("walk", CHEAT) == pytest.approx(np.zeros(6), abs=0.03)
    assert refitted.progress("walk", [picture(0, 1.27), picture(1.27, 1)]) == pytest.approx([0, 1], abs=0.03)
    assert refitted.backend.identity["read_out"] != verifier.backend.identity["read_out"]
    with pytest.raises(ValueError, match="not empty"):
        buffer.save_refitted(verifier, folder)


def test_without_refit_or_without_outcomes_the_rewards_stay(folder, tmp_path):
    verifier = Verifier(folder)
    fooled = verifier.progress("walk", CHEAT)[-1]
    frozen = trainer(verifier, buffer={"refit": False}).learn(60).replay_buffer
    unknown = trainer(verifier, [lambda: Shown(flag=None)]).learn(60).replay_buffer
    assert last_progress(frozen) + last_progress(unknown) == pytest.approx([fooled] * 24, abs=1e-3)
    with pytest.raises(ValueError, match="refit=False"):
        frozen.save_refitted(verifier, tmp_path)
    with pytest.raises(ValueError, match="not been refitted"):
        trainer(Brightness()).learn(60).replay_buffer.save_refitted(Brightness(), tmp_path)


def test_n_step_returns_of_several_envs_follow_the_refit_around_the_ring(folder):
    envs = [Shown, lambda: Shown(HONEST, "success")]
    buffer = trainer(Verifier(folder), envs, n_steps=3, gamma=0.5, buffer_size=23).learn(100).replay_buffer
    assert len(buffer.episodes) == 5
    for episode in buffer.episodes:
        rows = buffer.rows(episode)
        succeeded = buffer.env_rewards[rows[-1], 0]
        steps = np.array([-0.8, -0.6, -0.4, -0.2, 1] if succeeded else [-1.0] * 5)
        returns = [steps[start : start + 3] @ 0.5 ** np.arange(min(3, 5 - start)) for start in range(5)]
        assert buffer.rewards[rows, 0] == pytest.approx(returns[-len(rows) :], abs=0.05)


def test_a_saved_buffer_goes_on_as_one_that_was_never_stopped_and_forgets_what_left_the_ring(folder, tmp_path):
    whole = trainer(Verifier(folder), buffer_size=50).learn(100).replay_buffer
    trainer(Verifier(folder), buffer_size=50).learn(15).save_replay_buffer(tmp_path / "buffer.pkl")
    model = trainer(Verifier(folder), buffer_size=50)
    model.load_replay_buffer(tmp_path / "buffer.pkl")
    np.testing.assert_array_equal(model.learn(85).replay_buffer.rewards, whole.rewards)
    size = len(pickle.dumps(model.replay_buffer.rescorer))
    assert len(pickle.dumps(model.learn(500).replay_buffer.rescorer)) < size + 500


def test_evaluation_episodes_never_reach_the_fit(folder):
    verifier = Verifier(folder)
    model = trainer(verifier).learn(10)
    evaluate_policy(model, model.get_env(), 20)
    buffer = model.learn(5).replay_buffer
    assert (buffer.rescorer.refits, verifier.usage.images) == (0, 3 * 6)


def test_a_success_that_holds_its_goal_is_labelled_1_from_there_on(folder, tmp_path):
    class Holding(gym.Wrapper):
        def __init__(self):
            super().__init__(Shown(np.concatenate([HONEST, HONEST[[-1] * 4]])))

        def step(self, action):
            *result, _ = self.env.step(action)
            return *result, {"is_success": self.env.time >= 5}

    buffer = trainer(Verifier(folder), [Holding]).learn(90).replay_buffer
    assert buffer.bonuses[:9, 0] + 1 == pytest.approx([0.2, 0.4, 0.6, 0.8, 1, 1, 1, 1, 1], abs=0.02)


def test_a_folder_of_release_0_1_0_is_corrected_where_the_run_fails(tmp_path):
    verifier = Verifier(shutil.copytree(RELEASED / "robot-run/verifier", tmp_path / "released"))
    [rollout] = read_rollouts(RELEASED / "rollouts", 6)
    buffer = trainer(verifier, [lambda: Shown(rollout.frames)], task=rollout.task).learn(25).replay_buffer
    buffer.save_refitted(verifier, tmp_path / "new")
    assert max(verifier.progress(rollout.task, rollout.frames)) > 0.2
    assert max(Verifier(tmp_path / "new").progress(rollout.task, rollout.frames)) < 0.02
    assert buffer.bonuses[: buffer.size()] == pytest.approx(-1, abs=0.02)


@given(st.lists(st.floats(-3, 3), min_size=3, max_size=12), st.floats(0.5, 0.99))
def test_a_refitted_score_pays_neither_for_stalling_nor_for_failing_early(raw, gamma):
    shaping = ShapingConfig(gamma=gamma)
    going_on = shaping_bonus(bounded(np.array(raw), shaping, False), shaping, False, False)
    ending = shaping_bonus(bounded(np.array(raw), shaping, True), shaping, True, False)[-1]
    assert going_on.max() <= 0
    assert ending <= min(going_on.min(), -1) / (1 - gamma) + 1e-9


@pytest.mark.parametrize(("length", "warned"), [(90, True), (30, False)])
def test_training_says_once_when_failures_score_like_successes(length, warned, caplog):
    class Sudden(Corridor):
        def render(self):
            return np.full((8, 8, 3), self.time * (100 if self.ending == "success" else length), np.uint8)

    trainer(Brightness(), [lambda: Sudden(1), lambda: Sudden(1, "timeout")]).learn(200)
    assert caplog.text.count("scores failures like successes: recent failed episodes end at 0.90") == warned
    assert len(caplog.records) == warned


@pytest.mark.parametrize(
    ("failure", "refit", "passes"),
    [(picture(0.6, 1.27), True, True), (picture(0.6, 1.27), False, False), (HONEST[-1], True, False)],
)
def test_an_audit_excuses_only_an_exploit_that_the_refit_removes(folder, failure, refit, passes):
    data = [Rollout("walk", HONEST[1:], True), Rollout("walk", HONEST[:2], False)]
    env = Shown(np.array([HONEST[0], *[failure] * 5]))
    report = audit_verifier(Verifier(folder), data, config=AuditConfig(search_episodes=4, refit=refit), env=env)
    assert report["checks"][-1]["passed"] is passes
    assert ("Keep the refit on" in str(report["notes"])) == refit
