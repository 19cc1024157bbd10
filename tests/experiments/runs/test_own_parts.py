"""Runs on a user's own env, verifier and learner, and their evaluation."""

from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import pytest
from stable_baselines3 import PPO

from verifier_rl import compare, evaluate
from verifier_rl.configs.robot import RobotRun, SacConfig
from verifier_rl.experiments.cli import main
from verifier_rl.experiments.runs import train
from verifier_rl.rewards.data.video import read_video
from verifier_rl.trainers.sac import EnsembleSAC

from support.fakes import Brightness, Corridor

SAC_SETTINGS = SacConfig(updates=1, warmup=10, batch_size=4, critics=3, hidden=(7,), tau=0.25)
CONFIG = RobotRun(steps=20, evaluations=2, evaluation_episodes=1, sac=SAC_SETTINGS)


def test_every_setting_in_the_record_was_used(tmp_path):
    record = train(replace(CONFIG, episode_steps=3), tmp_path, make_env=Corridor, verifier=Brightness())
    model = EnsembleSAC.load(tmp_path / "model.zip")
    assert (model.tau, model.policy_kwargs["net_arch"], model.policy_kwargs["n_critics"]) == (0.25, [7], 3)
    assert record["curve"][-1]["success"] == 0, "three steps are too few"
    assert record["config"].keys().isdisjoint({"env", "task", "image_size", "verifier", "flow"})


@pytest.mark.parametrize(
    ("arm", "name", "message"),
    [
        ("verifier", "Pendulum-v1", "no `instruction`"),
        ("oracle", "Pendulum-v1", "oracle reads"),
        ("verifier", "CartPole-v1", "continuous actions"),
    ],
)
def test_an_arm_that_cannot_run_is_refused_before_any_training(tmp_path, arm, name, message):
    with pytest.raises(ValueError, match=message):
        compare(CONFIG, tmp_path, ["sparse", arm], make_env=lambda: gym.make(name), verifier=Brightness())
    assert not list(tmp_path.iterdir())


def test_an_own_learner_gets_the_reward_at_each_step_and_can_be_evaluated_and_filmed(tmp_path):
    models = []

    def learner(env, seed):
        models.append(PPO("MlpPolicy", env, n_steps=5, batch_size=5, n_epochs=1, gamma=0.9, seed=seed))
        return models[-1]

    parts = {"make_env": lambda: Corridor(5, "failure", flag="won"), "verifier": Brightness(), "learner": learner}
    parts |= {"task": "stroll", "success": "won"}
    assert "sac" not in train(CONFIG, tmp_path, **parts)["config"]
    assert models[0].rollout_buffer.rewards.ravel() == pytest.approx([-0.99, -0.98, -0.97, -0.96, -9.6])
    result = evaluate(tmp_path, 4, 1, **parts)
    assert (result["step"], result["success"], result["ci95"]) == (20, 0, pytest.approx([0, 0.49], abs=0.01))
    assert read_video(Path(result["videos"][0]), None)[1].shape == (6, 496, 384, 3)
    with pytest.raises(SystemExit, match="your own make_env"):
        main(["evaluate", str(tmp_path)])
    with pytest.raises(ValueError, match="a multiple of 5"):
        train(replace(CONFIG, steps=24), tmp_path / "odd", **parts)


def test_every_thins_an_own_learners_scores_and_is_refused_without_one(tmp_path):
    models, config = [], replace(CONFIG, every=2)

    def learner(env, seed):
        models.append(PPO("MlpPolicy", env, n_steps=5, batch_size=5, n_epochs=1, seed=seed))
        return models[-1]

    parts = {"make_env": lambda: Corridor(5, "failure"), "verifier": Brightness()}
    train(config, tmp_path / "own", learner=learner, **parts)
    assert models[0].rollout_buffer.rewards.ravel()[:4] == pytest.approx([-1, -0.98, -0.98, -0.96])
    with pytest.raises(ValueError, match="only to your own learner"):
        train(config, tmp_path / "ours", **parts)
