"""Fakes for pure logic and faults."""

import re
from dataclasses import replace
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from verifier_rl import VerifierError
from verifier_rl.rewards.backends.base import Usage
from verifier_rl.rewards.scoring.letters import spread


class Corridor(gym.Env):
    """The observation and the frame's brightness both count the steps taken."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    render_mode = "rgb_array"
    instruction = "walk"

    def __init__(self, length=5, ending="success", keyed=False, step_reward=0.0, flag="is_success"):
        self.length, self.ending, self.keyed, self.step_reward, self.flag = length, ending, keyed, step_reward, flag
        box = spaces.Box(0, 1e6, (1,))
        self.observation_space = spaces.Dict({"x": box}) if keyed else box
        self.action_space = spaces.Box(-1, 1, (1,))
        self.renders = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._observe(), {}

    def step(self, action):
        self.time += 1
        over = self.time == self.length
        success = over and self.ending == "success"
        timeout = over and self.ending == "timeout"
        info = {self.flag: success} if self.flag else {}
        return self._observe(), self.step_reward + success, over and not timeout, timeout, info

    def render(self):
        self.renders += 1
        return np.full((8, 8, 3), min(self.time, 255), np.uint8)

    def _observe(self):
        x = np.array([self.time], np.float32)
        return {"x": x} if self.keyed else x


class Brightness:
    """Progress is the frame's brightness in hundredths. It fails on the calls that `fails` picks."""

    def __init__(self, fails=None):
        self.fails, self.calls = fails, 0

    def progress(self, task, frames):
        self.calls += 1
        if self.fails and self.fails(self.calls):
            raise ConnectionError("the server is down")
        return [min(1, frame[0, 0, 0] / 100) for frame in frames]


class NumberBackend:
    """Each candidate or step is the text of its own score. Slot A gets `bias` more."""

    identity = {"model": "numbers"}  # noqa: RUF012

    def __init__(self, bias=0.0):
        self.usage, self.bias, self.batches = Usage(), bias, []

    def read(self, queries, memory=None):
        self.batches.append(list(queries))
        return [self._answer(query) for query in queries]

    def write(self, queries, sampling, memory=None):
        return [f"analysis {seed}" for seed in sampling.seeds]

    def fits(self, queries, reserve):
        return [True] * len(queries)

    def _answer(self, query):
        texts = [item[0] for item in query.items[-len(query.slots) :]]
        if "down" in texts:
            return VerifierError("down")
        scores = np.array([float(text) for text in texts])
        scores[0] += self.bias
        return 0.5 * spread(scores, query.levels)


class FirstNumberBackend(NumberBackend):
    """A candidate's score is the first decimal in it."""

    def _answer(self, query):
        texts = [item[0] for item in query.items[-len(query.slots) :]]
        numbers = [re.search(r"\d\.\d+|down", text)[0] for text in texts]
        return super()._answer(replace(query, items=tuple((number,) for number in numbers)))


class Ranker:
    """A user's own verifier: `score` maps a candidate's text to a number."""

    def __init__(self, score=len):
        self.score, self.calls = score, []

    def rank(self, task, candidates):
        self.calls.append((task, candidates))
        return SimpleNamespace(scores=[self.score(candidate) for candidate in candidates])
