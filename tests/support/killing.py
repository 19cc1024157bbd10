"""A small run with a refitted verifier, and a way to kill it and to compare how it ends."""

import json
import multiprocessing
import os
import time
import zipfile
from dataclasses import replace

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

import verifier_rl.experiments.runs.robot.train  # noqa: F401  Loaded once, in the fork server.
from verifier_rl import Verifier, fit_verifier, record_demonstrations
from verifier_rl.configs.fit import FitConfig
from verifier_rl.configs.robot import RobotRun, SacConfig
from verifier_rl.experiments.runs import train
from verifier_rl.experiments.runs.robot.checkpoint import read_checkpoint

SAC = SacConfig(updates=1, warmup=20, batch_size=8, critics=2, hidden=(8,), n_steps=2, discount=0.9)
CONFIG = RobotRun(steps=150, evaluations=10, evaluation_episodes=2, frames=3, repeatable=True, record=True, sac=SAC)


class Windy(gym.Env):
    """A dot on a line, with a random start and random gusts."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    render_mode, instruction = "rgb_array", "go right"

    def __init__(self):
        self.observation_space, self.action_space = spaces.Box(-9, 9, (1,)), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time = self.np_random.uniform(0, 0.5), 0
        return np.float32([self.place]), {}

    def step(self, action):
        self.place, self.time = self.place + 0.3 * action[0] + self.np_random.normal(0, 0.05), self.time + 1
        success = bool(self.place > 1)
        return np.float32([self.place]), success - 1.0, success, self.time == 7, {"is_success": success}

    def render(self):
        return np.full((32, 32, 3), np.clip(100 + 100 * self.place, 0, 255), np.uint8)


def fit(folder):
    record_demonstrations(Windy(), lambda _: np.ones(1), folder / "demonstrations", 3)
    fit_verifier(folder / "demonstrations", "pixels", folder / "fitted", FitConfig(image_size=32))
    return folder / "fitted"


def run(out, fitted, seed=0):
    torch.set_num_threads(1)
    train(replace(CONFIG, seed=seed), out, make_env=Windy, verifier=Verifier(fitted))


def run_until(seconds, number, *arguments):
    """Run in a new process, and send it the signal after so long. Returns the time that it took, if it finished."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    process = context.Process(target=run, args=arguments)
    process.start()
    began = time.monotonic()
    process.join(seconds)
    if process.exitcode is not None:
        assert process.exitcode == 0
        return time.monotonic() - began
    os.kill(process.pid, number)
    process.join()
    return None


def ending(out):
    """All that must not depend on where a run was stopped."""
    record, buffer = json.loads((out / "run.json").read_text()), read_checkpoint(out)["buffer"]
    with zipfile.ZipFile(out / "model.zip") as archive:
        weights = torch.load(archive.open("policy.pth"))
    rollouts = {file.name: dict(np.load(file)) for file in out.glob("rollouts/*")}
    refitted = [file.read_bytes() for file in out.glob("refitted/*.safetensors")]
    kept = {name: record.get(name) for name in ("complete", "curve", "usage", "sample_curve")}
    tables = {"rewards": buffer.rewards[: buffer.size()], "actions": buffer.actions[: buffer.size()]}
    return (
        kept
        | tables
        | {"weights": {k: x.numpy() for k, x in weights.items()}, "rollouts": rollouts, "refitted": refitted}
    )
