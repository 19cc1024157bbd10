import tracemalloc
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from verifier_rl import ProgressReward, RelabelingReplayBuffer, VerifierError
from verifier_rl.wrappers.step_info import success_flag

from support.fakes import Brightness, Corridor


def finish(env):
    env.reset()
    while True:
        *_, info = env.step(env.action_space.sample())
        if info["verifier_rl"].episode:
            return info["verifier_rl"].episode


def test_ten_frames_are_spread_over_the_steps_beside_the_envs_reward():
    episode = finish(ProgressReward(Corridor(45), Brightness(), weight=2))
    assert episode.rollout.steps == list(range(0, 46, 5))
    result = episode.relabel()
    assert result.env_rewards.tolist() == [0] * 44 + [1]
    assert result.rewards == pytest.approx([2 * (step / 100 - 1) for step in range(1, 45)] + [1])


@pytest.mark.parametrize(
    ("settings", "last"),
    [
        ({"ending": "failure"}, -9.5),
        ({"ending": "timeout"}, -0.95),
        ({"ending": "success", "flag": "success"}, 0),
        ({"ending": "success", "flag": None}, 0),
        ({"ending": "success", "flag": None, "step_reward": -1.0}, 0),
        ({"ending": "failure", "flag": None, "step_reward": 1.0}, -9.5),
        ({"ending": "failure", "flag": None, "step_reward": -1.0}, 0),  # As MountainCar ends at its goal.
    ],
)
def test_the_last_step_is_charged_by_how_the_episode_ended(settings, last):
    assert finish(ProgressReward(Corridor(**settings), Brightness(), gamma=0.9)).relabel().bonus[-1] == pytest.approx(
        last
    )


def test_an_ending_of_unknown_outcome_costs_no_more_than_any_step_and_is_warned_of():
    with pytest.warns(UserWarning, match="Pass success="):
        episode = finish(ProgressReward(Corridor(ending="failure", flag=None), Brightness()))
    assert (episode.rollout.success, episode.relabel().bonus[-1]) == (None, pytest.approx(-0.95))


@pytest.mark.parametrize(("success", "goal_step"), [("won", 5), (lambda state, info: state[0] >= 3, 3)])
def test_success_can_be_an_info_key_or_a_function(success, goal_step):
    rollout = finish(ProgressReward(Corridor(flag="won"), Brightness(), success=success)).rollout
    assert (rollout.success, rollout.goal_step) == (True, goal_step)


@pytest.mark.parametrize(("success", "message"), [("wno", "which has won"), (lambda *_: 0.5, "function returns must")])
def test_a_wrong_success_is_named(success, message):
    with pytest.raises(ValueError, match=message):
        finish(ProgressReward(Corridor(flag="won"), Brightness(), success=success))


def test_a_long_episode_renders_few_frames_that_are_nearly_even():
    env = ProgressReward(Corridor(5000), Brightness())
    assert finish(env).rollout.steps == pytest.approx(np.linspace(0, 5000, 10), abs=64)
    assert env.unwrapped.renders < 300


@pytest.mark.parametrize("curve", [[0.5], [np.nan] * 6, [2.0] * 6, None, "text"])
def test_a_bad_curve_is_an_error(curve):
    verifier = type("Broken", (), {"progress": lambda self, task, frames: curve})()
    with pytest.raises(VerifierError):
        finish(ProgressReward(Corridor(), verifier)).relabel()


def test_it_passes_gymnasiums_checker():
    with pytest.warns(UserWarning, match="different from the unwrapped|spec"):
        check_env(ProgressReward(Corridor(), Brightness()))


@pytest.mark.parametrize("mode", [gym.vector.AutoresetMode.NEXT_STEP, gym.vector.AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("kind", [gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv])
def test_a_loop_over_gymnasiums_vector_envs_meets_each_episode_once(kind, mode):
    verifier, episodes = Brightness(), []
    with closing(kind([lambda: ProgressReward(Corridor(3), verifier)] * 2, autoreset_mode=mode)) as envs:
        envs.reset()
        for _ in range(8):
            *_, infos = envs.step(envs.action_space.sample())
            episodes += [entry.episode for entry in infos["verifier_rl"] if entry.episode]
    assert len({episode.rollout.name for episode in episodes}) == len(episodes) == 4
    for episode in episodes:
        assert episode.relabel().rewards == pytest.approx([-0.99, -0.98, 1])
    assert verifier.calls == 4


@pytest.mark.parametrize(("trainer", "kind"), [(SAC, DummyVecEnv), (SAC, SubprocVecEnv), (PPO, DummyVecEnv)])
def test_training_without_the_buffer_stops_at_the_first_step_and_the_envs_still_close(trainer, kind):
    verifier = Brightness()
    with closing(kind([lambda: ProgressReward(Corridor(), verifier)])) as env:
        model = trainer("MlpPolicy", env)
        with pytest.raises(RuntimeError, match="replay_buffer_class=RelabelingReplayBuffer"):
            model.learn(10)
        assert (model.num_timesteps, getattr(env, "waiting", False)) == (1, False)


@pytest.mark.filterwarnings("error")
def test_evaluating_is_silent_needs_no_buffer_and_costs_no_verifier_call():
    verifier, returns = Brightness(), []
    env = Monitor(ProgressReward(Corridor(), verifier))

    class Evaluate(EvalCallback):
        def _on_rollout_end(self):
            returns.append(evaluate_policy(self.model, env, n_eval_episodes=5))

    SAC("MlpPolicy", Corridor(), buffer_size=100).learn(10, Evaluate(env, eval_freq=5, verbose=0))
    assert (returns, verifier.calls) == ([(1, 0)] * 10, 0)


@pytest.mark.parametrize("shape", [(1080, 1920, 3), (1080, 1920), (1080, 1920, 1)])
def test_large_frames_shrink_when_they_are_taken(shape):
    class Cinema(Corridor):
        def render(self):
            return np.full(shape, self.time, np.uint8)

    env = ProgressReward(Cinema(12), Brightness())
    tracemalloc.start()
    frames = finish(env).rollout.frames
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (frames.shape[:3], frames[-1].min(), frames[-1].max()) == ((10, 288, 512), 12, 12)
    assert peak < 3 * np.prod(shape)
    assert finish(ProgressReward(Cinema(1), Brightness(), image_size=64)).rollout.frames.shape[1:3] == (36, 64)


@pytest.mark.parametrize("flag", [True, 1, 1.0, np.float32(1), np.True_, np.ones(1), torch.tensor(True)])
def test_a_success_flag_of_any_numeric_type_is_read(flag):
    assert (success_flag({"is_success": flag}), success_flag({"success": flag * 0})) == (True, False)


@pytest.mark.parametrize("flag", [np.nan, np.float32("nan"), "False", np.str_("0"), 0.5, -1, [False], np.zeros(2)])
def test_any_other_success_flag_is_an_error_that_names_it(flag):
    with pytest.raises(ValueError, match=r'info\["success"\] must be'):
        success_flag({"success": flag})


def test_mistakes_in_the_set_up_name_their_fix():
    with pytest.raises(ValueError, match="rgb_array"):
        ProgressReward(gym.make("CartPole-v1"), Brightness(), task="balance")
    with pytest.raises(ValueError, match="task="):
        ProgressReward(gym.make("CartPole-v1", render_mode="rgb_array"), Brightness())
    with pytest.raises(TypeError, match=r"progress\(task, frames\)"):
        ProgressReward(Corridor(), "org/model")
    with pytest.raises(ValueError, match="wrapped in ProgressReward"):
        SAC("MlpPolicy", Corridor(), replay_buffer_class=RelabelingReplayBuffer).learn(5)
    skipping = gym.wrappers.MaxAndSkipObservation(ProgressReward(Corridor(50), Brightness()), 2)
    with pytest.raises(ValueError, match="skips steps"):
        SAC("MlpPolicy", skipping, replay_buffer_class=RelabelingReplayBuffer).learn(5)
