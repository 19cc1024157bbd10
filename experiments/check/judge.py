"""Try a run's verifier, and estimate what it will cost."""

import math
import time
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np

from verifier_rl.configs.fit import PIXELS
from verifier_rl.configs.grpo import GrpoRun
from verifier_rl.configs.presets import Run
from verifier_rl.configs.robot import RobotRun
from verifier_rl.configs.verifier import VerifierConfig
from verifier_rl.experiments.check.machine import Needs
from verifier_rl.rewards.backends.base import Usage
from verifier_rl.rewards.backends.costs import CountingBackend
from verifier_rl.rewards.errors import VerifierError
from verifier_rl.rewards.scoring.evidence import Frame
from verifier_rl.rewards.verifier import Verifier

_PATIENCE = 40.0
"""Seconds for a server's reply."""
_ENV_IDS = {"fetch": "verifier_rl/Fetch-v0", "libero": "verifier_rl/Libero-v0", "metaworld": "verifier_rl/MetaWorld-v0"}


class Trial:
    """One run's verifier. `check` comes first, since it learns what `estimate` needs."""

    def __init__(self, run: Run, settings: VerifierConfig, needs: Needs) -> None:
        self._run, self._settings, self._needs = run, settings, needs
        self._request_seconds: float | None = None
        self._is_fitted = False

    def check(self) -> str:
        """A server gives one real score. A model for this process has its settings and chat template read."""
        if self._settings.is_remote:
            return self._ask_server()
        run, name = self._run, self._settings.model
        if name == PIXELS:
            self._is_fitted = True
            return "raw pixels need no model"
        from verifier_rl.rewards.backends.fitted.folder import MANIFEST

        if name is not None and Path(name, MANIFEST).is_file():
            self._is_fitted = True
            return f"{name} is a fitted verifier"
        self._is_fitted = bool(run.fit_rollouts if isinstance(run, RobotRun) else run.task == "sums" and name)
        if name is not None:
            return self._read_model(name, loaded=True)
        if isinstance(run, RobotRun):
            raise ValueError("There is no model. Pass --verifier.model.")
        return self._read_model(run.model, loaded=not run.lora_rank) if run.task == "data" else "the policy judges"

    def estimate(self) -> str:
        """The verifier's requests, tokens, cost and time over the whole run."""
        if self._is_fitted:
            return "a fitted verifier reads each frame or solution once, and costs nothing"
        calls, usage = self._one_call()
        text = f"about {calls * usage.prompt_tokens:,} prompt tokens before shared prefixes are merged"
        text += f", and up to {calls * usage.generated_tokens:,} written"
        if not self._settings.is_remote:
            return text
        priced = any(self._settings.prices)
        text += f"; a cost of {calls * usage.cost:,.2f}" if priced else "; set --verifier.prices for the cost"
        if self._request_seconds is None:
            return text
        hours = calls * usage.requests * self._request_seconds / self._settings.concurrency / 3600
        return f"{text}; {calls * usage.requests:,} requests, which take {hours:,.1f} hours if each is as fast as this"

    def _ask_server(self) -> str:
        timeout = min(self._settings.timeout, _PATIENCE)
        settings = replace(self._settings, criteria=1, repeats=1, cache=None, timeout=timeout)
        with Verifier.from_config(settings) as verifier:
            began = time.monotonic()
            try:
                if isinstance(self._run, RobotRun):
                    verifier.progress("Turn on the light.", self._frames(1))
                else:
                    verifier.score("What is 12 times 12?", "12 times 12 is 144.")
            except VerifierError as error:
                if verifier.usage.reads:  # The logprobs came. This one sample says little of the real ones.
                    return f"the server gives logprobs, though this score could not be read: {error}"
                raise
            self._request_seconds = (time.monotonic() - began) / max(1, verifier.usage.requests)
        return f"{settings.model} gave a score from its logprobs, at {self._request_seconds:.2f} s a request"

    def _read_model(self, name: str, loaded: bool) -> str:
        import torch

        from verifier_rl.experiments.check.models import weightless
        from verifier_rl.rewards.backends.local.loading import load_processor, precision_of
        from verifier_rl.rewards.backends.local.tokens import PromptTokens
        from verifier_rl.rewards.backends.local.vision import FAMILIES

        model = weightless(name, self._needs)
        if isinstance(self._run, RobotRun) and model.config.model_type not in FAMILIES:
            raise ValueError(f"{name} cannot be shown images. Models of these types can: {', '.join(FAMILIES)}")
        if self._is_fitted:
            return f"{name} can be had, to fit a head on"
        PromptTokens(load_processor(name), None).letters()
        device = "cuda" if torch.cuda.is_available() else "cpu"
        if loaded and self._settings.device.startswith(("auto", device)):
            size = precision_of(self._settings.dtype, device).itemsize
            self._needs.memory["verifier"] = model.num_parameters() * size
        return f"{name} has a token for each letter, and its chat template a place for the score"

    def _one_call(self) -> tuple[int, Usage]:
        """How many groups or episodes the run has, and what the verifier uses on one of full length."""
        run = self._run
        settings = replace(self._settings, cache=None, analyst=None, analyst_url=None, analyst_key_variable=None)
        settings = replace(settings, max_cost=None)
        verifier = Verifier.from_config(settings, CountingBackend(settings))
        if isinstance(run, GrpoRun):
            verifier.rank("word " * 60, [f"{index:3}" * run.new_tokens for index in range(run.group_size)])
            return run.steps * run.groups, verifier.usage
        steps = run.episode_steps or gym.spec(_ENV_IDS[run.env]).max_episode_steps or run.steps
        verifier.progress("Pick up the object, and put it in its place.", self._frames(run.frames))
        return math.ceil(run.steps / steps), verifier.usage

    def _frames(self, count: int) -> list[Frame]:
        assert isinstance(self._run, RobotRun)
        return [np.full((self._run.image_size,) * 2 + (3,), index % 256, np.uint8) for index in range(count)]
