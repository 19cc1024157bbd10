"""Settings of the benchmarks."""

from dataclasses import dataclass
from typing import Literal, get_args

from verifier_rl.configs.checks import check_int
from verifier_rl.configs.verifier import Precision

Job = Literal[
    "rank",
    "progress",
    "server",
    "frame",
    "rank_gpu",
    "progress_gpu",
    "tracker",
    "scaling",
    "reward",
    "libero",
    "relabel",
    "memory",
    "buffer",
    "update",
    "refit",
    "envs",
    "video",
    "lerobot",
    "fit",
    "startup",
    "serve",
    "proxy",
    "best_of",
    "peer",
]


@dataclass(frozen=True)
class BenchConfig:
    """Which benchmarks run, on which models and at what sizes."""

    jobs: tuple[Job, ...] = tuple(job for job in get_args(Job) if job not in ("best_of", "peer", "server"))
    text_model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    vision_model: str = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
    dtype: Precision = "auto"
    compile: bool = False
    candidates: int = 16
    lengths: tuple[int, int] = (50, 512)
    """The shortest and longest candidate, in tokens."""
    one_length: int | None = None
    """The length of one candidate among those."""
    frames: int = 10
    baseline_prompts: int = 16
    """A baseline is timed on this many of its prompts, of all lengths, and scaled. 0 times them all."""
    image_size: int = 256
    math: str | None = None
    """A table with an answer column, for the reward job. Unset: made-up answers."""
    solutions: str | None = None
    """For the best_of job: a table with four labelled solutions for each of 500 problems."""
    text_url: str | None = None
    """For the peer and server jobs: a server of text_model."""
    vision_url: str | None = None
    """For the peer job: a server of vision_model."""
    peer_tokens: int = 32
    """For the peer job: the longest analysis on both sides."""
    peer_concurrency: int = 2
    """For the peer job: requests in flight on both sides."""

    def __post_init__(self) -> None:
        for name, low in {"candidates": 2, "frames": 2, "baseline_prompts": 0, "image_size": 32}.items():
            check_int(name, getattr(self, name), low)
