"""A stopwatch, a memory gauge and made-up inputs, for the benchmarks."""

import resource
import sys
import time
from collections.abc import Callable

import numpy as np

from verifier_rl.rewards.scoring.evidence import Frame

type Measurements = dict[str, float | str | None]
"""What one benchmark found, by name."""

WORDS = ["so", "the", "sum", "is", "then", "we", "add", "and", "get", "half", "of", "it", "x", "y", "equals", "two"]


def seconds(job: Callable[..., object], *arguments: object) -> float:
    """Time one call of `job`."""
    start = time.perf_counter()
    job(*arguments)
    return time.perf_counter() - start


def peak_mb() -> float:
    """The most memory that this process has held so far, in MiB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def words(count: int, rng: np.random.Generator) -> str:
    """Text of about one token a word."""
    return " ".join(rng.choice(WORDS, count))


def noise_frames(count: int, size: int) -> Frame:
    """Square RGB frames of random pixels, the same at every call."""
    return np.random.default_rng(count).integers(0, 256, (count, size, size, 3), dtype=np.uint8)
