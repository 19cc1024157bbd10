"""What the package costs apart from a model's own time, and how it fares against the peer on one server."""

import io
import subprocess
import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import PIL.Image

from verifier_rl.configs.bench import BenchConfig
from verifier_rl.experiments.bench.timing import Measurements, noise_frames, seconds, words
from verifier_rl.rewards.backends.base import Memory, Usage
from verifier_rl.rewards.data.tables import read_table
from verifier_rl.rewards.scoring.evidence import Floats
from verifier_rl.rewards.scoring.prompts import Query
from verifier_rl.rewards.verifier import Verifier
from verifier_rl.trainers.grpo.reward import VerifierReward


class Instant:
    """A stand-in back end that answers at once, at random."""

    def __init__(self) -> None:
        self.usage, self._rng = Usage(), np.random.default_rng(0)

    def read(self, queries: Sequence[Query], memory: Memory | None = None) -> list[Floats]:
        """Two random distributions for each query."""
        return list(self._rng.dirichlet(np.ones(20), (len(queries), 2)))

    def fits(self, queries: Sequence[Query], reserve: int) -> list[bool]:
        """Every query fits."""
        return [True] * len(queries)


def reward(config: BenchConfig) -> Measurements:
    """Groups of 16 × 400 words. A quarter of the answers are right, and each other is another problem's answer."""
    rng = np.random.default_rng(0)
    golds = (
        [str(row["answer"]) for row in read_table(config.math) if "answer" in row]
        if config.math
        else [rf"\frac{{{n}\sqrt{{2}}}}{{7}}" if n % 4 == 0 else str(n) for n in range(8000)]
    )
    backend: Any = Instant()
    function = VerifierReward(Verifier(backend, rubric="math"), group_size=16)

    def batch(groups: int) -> float:
        answers = np.repeat(rng.choice(golds, groups), 16).tolist()
        given = [gold if rng.random() < 0.25 else golds[rng.integers(len(golds))] for gold in answers]
        prompts = np.repeat([words(100, rng) for _ in range(groups)], 16).tolist()
        completions = [f"{words(400, rng)} \\boxed{{{answer}}}" for answer in given]
        return seconds(lambda: function(prompts, completions, answer=answers))

    first, usual, large = batch(64), batch(64), batch(640)
    return {"first_seconds": first, "seconds_for_64": usual, "seconds_for_640": large, "growth": large / usual}


def startup(config: BenchConfig) -> Measurements:
    """Time importing the package and asking for `--help`, each in a new process."""
    commands = {
        "import_seconds": ["-c", "import verifier_rl"],
        "help_seconds": ["-m", "verifier_rl.experiments.cli", "--help"],
    }
    return {
        name: min(seconds(subprocess.check_output, [sys.executable, *x]) for _ in range(3))
        for name, x in commands.items()
    }


def peer(config: BenchConfig) -> Measurements:
    """Against llm-verifier 0.3, with one criterion. Every analysis is capped at `peer_tokens`, also at its defaults.

    Matched means an analysis and one repeat on both sides. Each timing has its own task, so none inherits a cache.
    """
    import llm_verifier
    import openai

    rng = np.random.default_rng(0)
    result: Measurements = {}
    matched = {"analysis": True, "analysis_tokens": config.peer_tokens}

    def capped(url: str) -> SimpleNamespace:
        client: Any = openai.OpenAI(base_url=url, api_key="none", timeout=3600)

        def create(**request: Any) -> object:
            return client.chat.completions.create(
                **request | {"max_tokens": min(request["max_tokens"], config.peer_tokens)}
            )

        return SimpleNamespace(models=client.models, chat=SimpleNamespace(completions=SimpleNamespace(create=create)))

    def ours(model: str, url: str, **settings: Any) -> Verifier:
        return Verifier(model, base_url=url, timeout=3600, concurrency=config.peer_concurrency, min_mass=0, **settings)

    def race(name: str, theirs: Callable[..., object], mine: Callable[..., object]) -> None:
        for label, their_settings, my_settings in [("matched", {"n_evaluations": 1}, matched), ("defaults", {}, {})]:
            times = seconds(theirs, words(20, rng), their_settings), seconds(mine, words(20, rng), my_settings)
            result.update({f"{name}_{label}_ratio": times[0] / times[1], f"{name}_{label}_seconds": times[1]})

    if (text := config.text_url) is not None:
        candidates = [words(n, rng) for n in rng.integers(config.lengths[0], config.lengths[1] + 1, config.candidates)]
        shared = {"criteria": {"correctness": "Is the solution right?"}, "max_workers": config.peer_concurrency}
        race(
            "rank",
            lambda task, x: llm_verifier.select(task, candidates, client=capped(text), progress=False, **shared, **x),
            lambda task, x: ours(config.text_model, text, **x).rank(task, candidates),
        )
    if (vision := config.vision_url) is not None:
        frames = noise_frames(10, config.image_size)

        def track(task: str, settings: dict[str, object]) -> None:
            online = llm_verifier.ProgressTracker(task, client=capped(vision), **settings)
            for frame in frames:
                PIL.Image.fromarray(frame).save(png := io.BytesIO(), "PNG")
                online.update("", images=png.getvalue())

        race("progress", track, lambda task, x: ours(config.vision_model, vision, **x).progress(task, frames))
    if not result:
        raise ValueError("The peer job needs --text-url or --vision-url")
    return result
