"""Settings of a verifier."""

import os
import re
from dataclasses import dataclass
from typing import Literal, get_args

from verifier_rl.configs.checks import check_choice, check_int, check_number

LETTERS = "ABCDEFGHIJKLMNOPQRST"
GOOGLE = ("gemini:", "vertex:")
"""What the names of models on the Gemini API and on Vertex AI begin with."""

Readout = Literal["strengths", "wins"]
Schedule = Literal["pivots", "ring"]
Api = Literal["auto", "vllm", "sglang", "llamacpp", "openai"]
Precision = Literal["auto", "fast", "float32", "bfloat16", "float16"]


@dataclass(frozen=True)
class VerifierConfig:
    """Which model judges, and how its scores are read.

    Each field is also an argument of `Verifier`, a flag of the commands, and a key of a preset's `[verifier]` table.
    Most uses need only these few. Every field is described where it is defined.

    Args:
        model: A Hub id or a folder; with base_url, the name that the server knows; gemini:NAME; or vertex:NAME.
        rubric: general, math, robot, code, or a TOML file. Unset: robot for progress over frames, otherwise general.
        analysis: Let the model write an analysis before the score is read.
        cache: A SQLite file that keeps every read, across runs and processes.
        base_url: An OpenAI-compatible API, such as http://localhost:8000/v1.

    Example:
        ```python
        from verifier_rl import Verifier, VerifierConfig

        config = VerifierConfig(model="Qwen/Qwen3-8B", rubric="math", analysis=True)
        verifier = Verifier.from_config(config)
        ```
    """

    model: str | None = None
    """A Hub id or a folder; with base_url, the name that the server knows; gemini:NAME; or vertex:NAME."""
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
    """A torch device. auto takes this process's GPU, or all of them for a model that is too large for one."""
    dtype: Precision = "auto"
    """auto is bfloat16 on a GPU and float32 on a CPU. fast is also bfloat16 on a CPU with instructions for it."""
    compile: bool = False
    """Compile the decoder's layers with torch.compile, which takes a while at the first call."""
    batch_tokens: int | None = None
    """The memory budget: tokens in one forward pass. Unset: 8,192 on a GPU and 1,024 on a CPU."""
    cache: str | None = None
    """A SQLite file that keeps every read, across runs and processes."""
    base_url: str | None = None
    """An OpenAI-compatible API, such as http://localhost:8000/v1."""
    api: Api = "auto"
    """Which server that is. auto asks it."""
    key_variable: str | None = None
    """The environment variable that holds the key. OpenAI's and Google's own are used only for their own hosts."""
    extra_body: str | None = None
    """A JSON object to add to each request to base_url."""
    analyst: str | None = None
    """Two-stage mode: this model writes the analysis, and needs no logprobs. It is named as model is."""
    analyst_url: str | None = None
    analyst_key_variable: str | None = None
    concurrency: int = 32
    """Requests in flight."""
    timeout: float = 120.0
    """Seconds for one try at a request."""
    retries: int = 6
    """The SDK's further tries, with growing waits that come to about 20 seconds."""
    prices: tuple[float, float] = (0.0, 0.0)
    """Per million tokens sent to a server, and per million that it writes."""
    max_cost: float | None = None
    """Send no request that would take the cost past this."""

    @property
    def is_remote(self) -> bool:
        """Whether the model runs on a server, and not in this process."""
        return self.base_url is not None or (self.model or "").startswith((*GOOGLE, "http://", "https://"))

    def __post_init__(self) -> None:
        check_int("granularity", self.granularity, 2, len(LETTERS))
        for name in ("repeats", "analysis_tokens", "pivots", "concurrency"):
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
        check_choice("api", self.api, get_args(Api))
        check_int("retries", self.retries, 0)
        check_number("timeout", self.timeout, 1e-3)
        if self.max_cost is not None:
            check_number("max_cost", self.max_cost, 0)
            if not any(self.prices):
                raise ValueError("max_cost needs prices. With prices=(1, 1), it counts millions of tokens.")
        for url in (self.base_url, self.analyst_url):
            if url is not None and not re.fullmatch(r"https?://[^/@?#\s]+(/[^?#\s]*)?", url):
                raise ValueError("A URL must look like http://host:port/v1, with no key, user or query in it")
        for variable in (self.key_variable, self.analyst_key_variable):
            if variable is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", variable):
                raise ValueError("A key variable is the upper-case name of an environment variable, not the key")
        if self.analyst is not None:
            object.__setattr__(self, "analysis", True)
        if self.cache is not None:
            object.__setattr__(self, "cache", os.fspath(self.cache))
        if not isinstance(self.criteria, int | None):
            names = (self.criteria,) if isinstance(self.criteria, str) else tuple(self.criteria)
            object.__setattr__(self, "criteria", names)
