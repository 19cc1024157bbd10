"""Settings of a verifier."""

from dataclasses import dataclass
from typing import Literal, get_args

from verifier_rl.configs.checks import check_choice, check_int, check_number

LETTERS = "ABCDEFGHIJKLMNOPQRST"

Readout = Literal["strengths", "wins"]
Schedule = Literal["pivots", "ring"]
Precision = Literal["auto", "float32", "bfloat16", "float16"]


@dataclass(frozen=True)
class VerifierConfig:
    """Which model judges, and how its scores are read."""

    model: str | None = None
    """A Hub id or a folder."""
    rubric: str | None = None
    """general, math, robot, code, or a TOML file. Unset: robot for progress over frames, otherwise general."""
    criteria: int | tuple[str, ...] | None = None
    """How many of the rubric's criteria to ask, or their names, or questions of your own. Unset: all."""
    granularity: int = 20
    """Levels on the scale. A is always the best."""
    repeats: int = 1
    """Reads to average. They differ in sampled analysis and slot order; identical ones are computed once."""
    analysis: bool = False
    """Let the model write an analysis before the score is read."""
    analysis_tokens: int = 256
    """The longest analysis."""
    temperature: float = 1.0
    """For sampling the analysis. Scores are always read at temperature 1."""
    discrete: bool = False
    """The baseline judge: take the likeliest letter instead of the expectation."""
    min_mass: float = 1e-3
    """With less probability than this on the letters, a score is unreadable."""
    schedule: Schedule = "pivots"
    """The Probabilistic Pivot Tournament, or only its first round of N comparisons."""
    pivots: int = 2
    """Candidates that everyone meets in the second round."""
    readout: Readout = "strengths"
    """Strengths fitted with a term for slot bias, or the paper's mean win probability."""
    image_size: int = 512
    """Larger images shrink to this many pixels on their longer side."""
    seed: int = 0
    """For the tournament's ring and the sampled analysis."""
    device: str = "auto"
    """A torch device. auto takes a GPU when there is one."""
    dtype: Precision = "auto"
    """auto is bfloat16 on a GPU and float32 on a CPU."""
    batch_tokens: int | None = None
    """The memory budget: tokens in one forward pass. Unset: 8,192 on a GPU and 1,024 on a CPU."""

    def __post_init__(self) -> None:
        check_int("granularity", self.granularity, 2, len(LETTERS))
        for name in ("repeats", "analysis_tokens", "pivots"):
            check_int(name, getattr(self, name), 1)
        check_int("image_size", self.image_size, 32)
        check_int("seed", self.seed, 0)
        if self.batch_tokens is not None:
            check_int("batch_tokens", self.batch_tokens, 1)
        check_number("temperature", self.temperature, 0)
        check_number("min_mass", self.min_mass, 0, 1)
        check_choice("schedule", self.schedule, get_args(Schedule))
        check_choice("readout", self.readout, get_args(Readout))
        check_choice("dtype", self.dtype, get_args(Precision))
        if not isinstance(self.criteria, int | None):
            names = (self.criteria,) if isinstance(self.criteria, str) else tuple(self.criteria)
            object.__setattr__(self, "criteria", names)
