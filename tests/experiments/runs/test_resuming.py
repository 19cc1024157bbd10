"""What a run's folder refuses, accepts and survives."""

import os
import pickle
from dataclasses import replace

import pytest
import torch
from stable_baselines3 import SAC, HerReplayBuffer

from verifier_rl import VerifierConfig, evaluate
from verifier_rl.configs.robot import RobotRun, SacConfig
from verifier_rl.experiments.runs import train
from verifier_rl.experiments.runs.records import only_writer
from verifier_rl.experiments.runs.robot.checkpoint import read_checkpoint, restore_model, write_checkpoint
from verifier_rl.trainers.sac import EnsembleSAC

from support.fakes import Corridor

SETTINGS = SacConfig(updates=1, warmup=5, batch_size=4, critics=2, hidden=(4,))
CONFIG = RobotRun(steps=20, evaluations=1, evaluation_episodes=1, reward="sparse", sac=SETTINGS)


def test_a_second_writer_is_refused_and_what_a_killed_one_left_is_cleared(tmp_path):
    with only_writer(tmp_path), pytest.raises(ValueError, match="Another process"):
        train(CONFIG, tmp_path, make_env=Corridor)
    (tmp_path / ".checkpoint.pkl.1.partial").touch()
    assert train(CONFIG, tmp_path, make_env=Corridor)["complete"]
    assert not list(tmp_path.glob("*.partial"))


def test_another_env_or_rubric_is_refused_and_another_port_is_not(tmp_path):
    (tmp_path / "rubric.toml").write_text("one")
    served = VerifierConfig("judge", rubric=str(tmp_path / "rubric.toml"), base_url="http://localhost:1/v1")
    config, out = replace(CONFIG, verifier=served), tmp_path / "run"
    train(config, out, make_env=Corridor)
    moved = replace(served, base_url="http://localhost:2/v1", timeout=7, concurrency=3)
    assert train(replace(config, verifier=moved), out, make_env=Corridor)["complete"]
    with pytest.raises(ValueError, match=r"inputs\.env\.ending was .*success"):
        train(config, out, make_env=lambda: Corridor(ending="failure"))
    (tmp_path / "rubric.toml").write_text("two")
    with pytest.raises(ValueError, match=r"inputs\.rubric"):
        train(config, out, make_env=Corridor)


def test_a_checkpoint_holds_what_exists_and_restores_the_learner(tmp_path):
    model, new = (EnsembleSAC.build(Corridor(), SETTINGS, 0.9, buffer_size=10**6) for _ in range(2))
    write_checkpoint(tmp_path, model.learn(20))
    assert (tmp_path / "checkpoint.pkl").stat().st_size < 10**5
    saved = read_checkpoint(tmp_path)
    assert (saved["buffer"].observations == model.replay_buffer.observations).all()
    restore_model(new, saved["model"])
    assert (new.num_timesteps, new._n_updates, new.log_ent_coef) == (20, model._n_updates, model.log_ent_coef)
    torch.testing.assert_close(new.policy.state_dict(), model.policy.state_dict())
    torch.testing.assert_close(*(each.critic.optimizer.state_dict()["state"] for each in (new, model)))


def test_a_checkpoint_that_would_run_code_or_is_cut_short_is_named(tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for data in (pickle.dumps({"format_version": 2, "buffer": Planted()}), pickle.dumps({"model": b"0" * 99})[:50]):
        (tmp_path / "checkpoint.pkl").write_bytes(data)
        with pytest.raises(ValueError, match=r"checkpoint\.pkl is damaged"):
            train(CONFIG, tmp_path, make_env=Corridor)
    assert not (tmp_path / "ran").exists()


def test_a_full_disk_is_named_and_the_last_checkpoint_survives(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    model = EnsembleSAC.build(Corridor(), SETTINGS, 0.9, buffer_size=10)
    write_checkpoint(tmp_path, model, curve="first")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"checkpoint\.pkl.*No space"):
        write_checkpoint(tmp_path, model, curve="second")
    assert (read_checkpoint(tmp_path)["curve"], len(list(tmp_path.iterdir()))) == ("first", 1)


def test_a_checkpoint_with_her_opens(tmp_path):
    import gymnasium as gym
    import gymnasium_robotics

    gym.register_envs(gymnasium_robotics)
    parts = {
        "make_env": lambda: gym.make("FetchPush-v4", max_episode_steps=5),
        "learner": lambda env, seed: SAC("MultiInputPolicy", env, buffer_size=99, replay_buffer_class=HerReplayBuffer),
    }
    train(CONFIG, tmp_path, **parts)
    assert evaluate(tmp_path, 1, 0, **parts)["step"] == 20
