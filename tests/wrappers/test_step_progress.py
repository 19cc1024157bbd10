"""The per-step reward, through each of its three wrappers."""

from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv

from verifier_rl import (
    ProgressReward,
    Rollout,
    StepProgressReward,
    VecProgressReward,
    VectorProgressReward,
    Verifier,
    VerifierError,
    fit_verifier,
)
from verifier_rl.configs.fit import FitConfig

from support.fakes import Brightness, Corridor


class Batched(Brightness):
    def __init__(self):
        super().__init__()
        self.batches = []

    def progress(self, task, frames):
        return super().progress(task, frames)

    def progress_many(self, attempts):
        self.batches.append(len(attempts))
        return [self.progress(*attempt) for attempt in attempts]


def play(env):
    env.reset()
    return [env.step(env.action_space.sample()) for _ in range(env.unwrapped.length)]


def rewards(env):
    return [step[1] for step in play(env)]


@pytest.mark.parametrize("form", ["cost", "paper-all", "potential"])
@pytest.mark.parametrize("ending", ["success", "failure", "timeout"])
def test_each_step_gets_what_relabelling_would_give_it(form, ending):
    settings = {"form": form, "weight": 2, "gamma": 0.9}
    episode = play(ProgressReward(Corridor(5, ending), Brightness(), **settings))[-1][4]["verifier_rl"].episode
    assert rewards(StepProgressReward(Corridor(5, ending), Brightness(), **settings)) == pytest.approx(
        episode.relabel().rewards
    )


def test_between_scored_steps_progress_is_unchanged():
    env = StepProgressReward(Corridor(5, "timeout"), Brightness(), every=2)
    assert rewards(env) == pytest.approx([-1, -0.98, -0.98, -0.96, -0.95])


@pytest.mark.parametrize(
    ("mode", "want"),
    [
        (gym.vector.AutoresetMode.NEXT_STEP, [[-0.99, -0.99], [1, -0.98], [0, -9.7], [-0.99, 0], [1, -0.99]]),
        (gym.vector.AutoresetMode.SAME_STEP, [[-0.99, -0.99], [1, -0.98], [-0.99, -9.8], [1, -0.99], [-0.99, -0.98]]),
        ("sb3", [[-0.99, -0.99], [1, -0.98], [-0.99, -9.8], [1, -0.99], [-0.99, -0.98]]),
    ],
)
def test_vector_envs_are_scored_in_one_batch_across_their_resets(mode, want):
    makers, verifier = [lambda: Corridor(2, flag="won"), lambda: Corridor(3, "failure", flag="won")], Batched()
    if mode == "sb3":
        envs = VecProgressReward(DummyVecEnv(makers), verifier, gamma=0.9, success="won")
    else:
        envs = VectorProgressReward(
            gym.vector.SyncVectorEnv(makers, autoreset_mode=mode), verifier, gamma=0.9, success="won"
        )
    with closing(envs):
        envs.reset()
        np.testing.assert_allclose([envs.step(np.zeros((2, 1)))[1] for _ in want], want, atol=1e-5)
    assert verifier.batches[:2] == [2, 2]


def test_a_brief_outage_is_bridged_and_a_lasting_one_raises():
    assert rewards(StepProgressReward(Corridor(2), Brightness(lambda call: call in (2, 3)))) == [-0.99, 1]
    with pytest.raises(VerifierError, match="down"):
        rewards(StepProgressReward(Corridor(), Brightness(lambda call: call > 1)))


@pytest.mark.parametrize("refit", [False, True])
def test_a_fitted_verifier_learns_that_a_place_which_it_overrates_is_a_failure(tmp_path, refit):
    class Mimic(Corridor):
        def render(self):
            frame = np.full((32, 32, 3), 20 * self.time, np.uint8)
            frame[:8, :8] = 255
            return frame

    frames = np.arange(0, 120, 20, dtype=np.uint8)[:, None, None, None] * np.ones((32, 32, 3), np.uint8)
    fit_verifier([Rollout("walk", frames, True)] * 3, "pixels", tmp_path, FitConfig(image_size=32))
    env = StepProgressReward(Mimic(5, "timeout"), Verifier(tmp_path), refit=refit)
    first, *_, last = [rewards(env)[-1] for _ in range(6)]
    assert first > -0.2
    assert last < -0.6 if refit else last == first
