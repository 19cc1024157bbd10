"""Settings of the benchmarks."""

from dataclasses import dataclass
from typing import Literal

from verifier_rl.configs.verifier import Precision

Job = Literal[
    "rank", "progress", "tracker", "scaling", "reward", "libero", "relabel", "memory", "buffer", "startup", "peer"
]


@dataclass(frozen=True)
class BenchConfig:
    jobs: tuple[Job, ...] = (
        "rank",
        "progress",
        "tracker",
        "scaling",
        "reward",
        "libero",
        "relabel",
        "memory",
        "buffer",
        "startup",
    )
    text_model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    vision_model: str = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
    dtype: Precision = "auto"
    candidates: int = 16
    lengths: tuple[int, int] = (50, 512)
    """The shortest and longest candidate, in tokens."""
    baseline_prompts: int = 16
    """The rank baseline is timed on this many of its prompts, and scaled by tokens. 0 times them all."""
    image_size: int = 256
    math: str | None = None
    """A table with an answer column, for the reward job. Unset: made-up answers."""
    text_url: str | None = None
    """For the peer job: a server of text_model."""
    vision_url: str | None = None
    """For the peer job: a server of vision_model."""
    peer_tokens: int = 32
    """For the peer job: the longest analysis on both sides."""
    peer_concurrency: int = 2
    """For the peer job: requests in flight on both sides."""
