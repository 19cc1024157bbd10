"""Robot runs, shrunk."""

import json
import os
import pickle
import signal
import subprocess
import sys
import time
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest

from verifier_rl.configs.grpo import GrpoRun
from verifier_rl.configs.presets import arm_of, load_preset, override
from verifier_rl.configs.robot import RobotRun, SacConfig
from verifier_rl.experiments.cli import main
from verifier_rl.experiments.runs import train
from verifier_rl.experiments.runs.records import whole_curve

from support import tiny
from support.fakes import Corridor


def run(line):
    main(line.split())


def record(folder):
    return json.loads((folder / "run.json").read_text())


def saved_buffer(folder):
    return pickle.loads((folder / "checkpoint.pkl").read_bytes())["buffer"]


def bonuses(buffer):
    return (buffer.rewards - buffer.env_rewards)[: buffer.size()].ravel()


TINY_FLOW = "--flow.demonstrations 1 --flow.updates 20 --evaluation-episodes 1 --sac.updates 1 --sac.no-compile"


def test_sac_on_libero_with_smolvlm2_scoring_real_frames(libero_assets, tmp_path):
    flags = "--fit-rollouts 0 --steps 420 --evaluations 1 --sac.warmup 19 --image-size 128 --frames 3"
    run(f"train libero-ketchup-small {TINY_FLOW} {flags} --loggers csv tensorboard --out {tmp_path}")
    done = record(tmp_path)
    assert (done["complete"], done["curve"][-1]["verifier"]["scored"], done["usage"]["images"]) == (True, 1, 6)
    assert "verifier/scored" in next(tmp_path.glob("logs/*/progress.csv")).read_text()
    assert list(tmp_path.glob("logs/*/events.out.tfevents*"))


def test_a_run_resumes_after_a_kill_and_after_ctrl_c(tmp_path, tmp_path_factory):
    judge = tiny.save("qwen3_vl", tmp_path_factory.mktemp("judge"))
    line = (
        f"train fetch {TINY_FLOW} --fit-rollouts 0 --verifier.model {judge} --no-repeatable --image-size 32 --frames 2"
    )
    line += f" --steps 1800 --evaluations 6 --sac.warmup 20 --out {tmp_path}"
    for evaluations, stop in [(2, signal.SIGKILL), (4, signal.SIGINT)]:
        with subprocess.Popen([sys.executable, "-m", "verifier_rl.experiments.cli", *line.split()]) as child:
            while child.poll() is None and not (
                (tmp_path / "run.json").exists() and len(record(tmp_path)["curve"]) >= evaluations
            ):
                time.sleep(0.02)
            time.sleep(0.1)
            os.kill(child.pid, stop)
        assert not record(tmp_path)["complete"]
    assert child.returncode == 130
    run(line)
    buffer = saved_buffer(tmp_path)
    assert [point["step"] for point in record(tmp_path)["curve"]] == list(range(0, 1801, 300))
    assert 360 - 3 * 8 < buffer.size() <= 360  # Each of the three stretches may end inside an episode of 8 chunks.
    unsuccessful = buffer.env_rewards[: buffer.size()].ravel() == 0
    assert (bonuses(buffer)[unsuccessful] < 0).all()
    with pytest.raises(SystemExit, match="other settings"):
        run(f"{line} --weight 7")


def test_weights_and_biases_gets_the_trainers_logs(tmp_path, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CACHE_DIR": str(tmp_path)}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    line = f"train fetch {TINY_FLOW} --reward sparse --steps 40 --evaluations 1 --loggers wandb --out {tmp_path}"
    subprocess.run([sys.executable, "-m", "verifier_rl.experiments.cli", *line.split()], check=True)
    assert b"eval/success" in next(tmp_path.glob("wandb/offline-run-*/*.wandb")).read_bytes()


CONFIG = RobotRun(steps=40, evaluations=2, evaluation_episodes=1, sac=SacConfig(updates=1, warmup=30, batch_size=4))


def test_success_is_read_under_either_name_and_never_assumed_absent(tmp_path):
    config = replace(CONFIG, reward="sparse", steps=4)
    assert train(config, tmp_path / "a", make_env=lambda: Corridor(flag="success"))["curve"][-1]["success"] == 1
    with pytest.raises(ValueError, match="is_success"):
        train(config, tmp_path / "b", make_env=lambda: Corridor(flag="won"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_between_two_evaluations_leaves_a_checkpoint_of_that_step(tmp_path, number):
    class Signalled(Corridor):
        steps = 0

        def step(self, action):
            self.steps += 1
            if self.steps == 13:
                signal.raise_signal(number)
            return super().step(action)

    before = signal.signal(number, lambda *_: pytest.fail("The run did not catch the signal"))
    try:
        with pytest.raises(KeyboardInterrupt):
            train(replace(CONFIG, reward="sparse"), tmp_path, make_env=Signalled)
    finally:
        signal.signal(number, before)
    assert saved_buffer(tmp_path).size() == 13
    assert not record(tmp_path)["complete"]


class ThereAndBack(gym.Wrapper):
    """Fetch from one start, whatever the agent does: the hand nears the block for three steps, and then backs off."""

    def __init__(self):
        super().__init__(gym.make("verifier_rl/Fetch-v0", max_episode_steps=6))

    def reset(self, *, seed=None, options=None):
        observation, info = self.env.reset(seed=0)
        offset = observation["state"][3:6]
        self.heading, self.steps = 0.5 * offset / np.linalg.norm(offset), 0
        return observation, info

    def step(self, action):
        self.steps += 1
        return self.env.step(np.append(self.heading if self.steps <= 3 else -self.heading, 0))


def progress_of_arm(arm, folder):
    """After each step of one episode, read back from the rewards: the cost form adds progress − 1."""
    config = replace(CONFIG, steps=6, evaluations=1, frames=7)
    train(arm_of(config, arm, 0), folder, make_env=ThereAndBack)
    return bonuses(saved_buffer(folder)) + 1


def test_the_oracles_rewards_follow_the_hand_there_and_back(tmp_path):
    with ThereAndBack() as env:
        env.reset()
        states = np.array([env.step(None)[0]["state"] for _ in range(6)])
    reach = np.linalg.norm(states[:, 3:6], axis=1)
    carry = np.linalg.norm(states[:, 6:9] - states[:, 3:6], axis=1)
    progress = progress_of_arm("oracle", tmp_path)
    assert progress == pytest.approx(1 - (np.tanh(reach / 0.12) + np.tanh(carry / 0.25)) / 2, abs=1 / 255)
    assert progress[2] > max(progress[0], progress[5]) + 0.02


def test_the_clocks_rewards_follow_time_alone(tmp_path):
    assert progress_of_arm("clock", tmp_path) == pytest.approx(np.arange(1, 7) / 6, abs=1e-6)


def test_a_part_for_the_other_kind_of_run_is_refused(tmp_path):
    with pytest.raises(TypeError, match="correctness"):
        train(CONFIG, tmp_path, correctness=max)
    with pytest.raises(TypeError, match="make_env"):
        train(GrpoRun(), tmp_path, make_env=Corridor)


METAWORLD = override(
    load_preset("metaworld").run,
    {"steps": 800, "evaluations": 1, "evaluation_episodes": 1, "fit_rollouts": 2, "frames": 3, "image_size": 32}
    | {"verifier": {"model": "pixels"}, "sac": {"compile": False, "warmup": 195, "n_steps": 1}},
)


def test_meta_worlds_arms_pay_for_the_same_demonstrations_and_differ_in_what_they_store(tmp_path):
    arms = ["verifier", "frozen", "dense", "demos", "verifier+demos"]
    runs = {arm: train(arm_of(METAWORLD, arm, 0), tmp_path / arm, shared=tmp_path) for arm in arms}
    buffers = {arm: saved_buffer(tmp_path / arm) for arm in arms}
    paid = runs["verifier"]["fit_steps"]
    assert [runs[arm]["fit_steps"] for arm in arms] == [paid, paid, 0, paid, paid]
    assert 100 < paid < 250
    assert [(tmp_path / arm / "refitted").exists() for arm in arms] == [True, False, False, False, True]
    assert len(list(tmp_path.glob("fits/fit-*"))) == 1

    extra = buffers["demos"].size() - buffers["dense"].size()
    assert paid / 4 <= extra < paid / 4 + 2
    for arm in ("demos", "verifier+demos"):
        buffer = buffers[arm]
        assert buffer.dones[:extra].sum() == 2
        moved = buffer.next_observations[:extra, 0, :3] - buffer.observations[:extra, 0, :3]
        assert np.corrcoef(moved.ravel(), buffer.actions[:extra, 0, :3].ravel())[0, 1] > 0.6
    assert set(buffers["demos"].rewards[:extra, 0]) == {-1, 0}
    assert (bonuses(buffers["verifier+demos"])[:extra] < 0).sum() > extra / 2
    dense = buffers["dense"].rewards[:200]
    assert -1 - METAWORLD.weight <= dense.min() < dense.max() < -1


def test_a_solved_run_stops_early_and_counts_as_staying_solved(tmp_path):
    done = train(replace(CONFIG, reward="sparse", evaluations=4, stop_at=0.9), tmp_path, make_env=Corridor)
    assert (len(done["curve"]), saved_buffer(tmp_path).size()) == (2, 10)
    assert whole_curve(done) == [(step, 1) for step in (0, 10, 20, 30, 40)]


@pytest.mark.parametrize("arm", ["dense", "demos", "pixels"])
def test_an_arm_that_the_env_or_the_settings_cannot_give_is_refused(arm):
    with pytest.raises(ValueError, match=r"only on metaworld|fit_rollouts"):
        arm_of(CONFIG, arm, 0)
