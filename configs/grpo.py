"""Settings of a GRPO run."""

from dataclasses import dataclass, field
from typing import Literal

from verifier_rl.configs.checks import check_int, check_number
from verifier_rl.configs.fit import FitConfig
from verifier_rl.configs.group_reward import GroupRewardConfig
from verifier_rl.configs.verifier import VerifierConfig


@dataclass(frozen=True)
class SumsConfig:
    """The running-sums task, its tiny policy, and how a verifier is fitted to it."""

    steps: int = 8
    """Sums per problem."""
    error_rates: tuple[float, float] = (0.4, 0.8)
    """The policy is cloned from a solver who gets each sum wrong at a rate drawn from this range."""
    updates: int = 1000
    seed: int = 1_000_000
    """Of the problems and the policy, so that every run of a comparison starts from the same ones."""
    fit_solutions: int = 512
    """The verifier is fitted on this many scripted solutions, each labelled with its first wrong step.
    0 uses the model as it is."""
    fit: FitConfig = field(default_factory=lambda: FitConfig(combine="mean", layers=1))

    def __post_init__(self) -> None:
        for name, low in {"steps": 1, "updates": 20, "fit_solutions": 0}.items():
            check_int(name, getattr(self, name), low)
        for rate in self.error_rates:
            check_number("error_rates", rate, 0, 1)


@dataclass(frozen=True)
class GrpoRun:
    """GRPO on problems with gold answers."""

    task: Literal["data", "sums"] = "data"
    """sums makes its own problems and policy, in place of data, eval_data and model."""
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """The policy: a Hub id or a folder."""
    data: str = "DigitalLearningGmbH/MATH-lighteval:train+test"
    """A JSONL, CSV or Parquet file, or a Hub id with :split. Problems that are also in eval_data are left out."""
    eval_data: str = "HuggingFaceH4/MATH-500:test"
    eval_limit: int = 0
    """Evaluate on only the first so many problems. 0 takes all."""
    instruction: str = "Work it out, and put your final answer in \\boxed{}."
    """Follows each problem."""
    thinking: bool = True
    """Passed to chat templates that have a thinking mode."""
    steps: int = 180
    groups: int = 64
    """Problems per step, over all processes."""
    group_size: int = 16
    micro_batch: int = 8
    """Completions in one forward pass on one device."""
    generation_batch: int | None = None
    """The most completions that one process generates at once, without vLLM. Unset: all those of a step."""
    new_tokens: int = 512
    temperature: float = 1.0
    learning_rate: float = 2e-5
    lora_rank: int = 32
    """0 trains all the weights."""
    vllm: bool = False
    """Generate with vLLM on the training GPUs. It needs the vllm extra."""
    vllm_memory: float = 0.5
    """The share of each GPU for vLLM's copy of the weights, and its keys and values."""
    vllm_context: int = 4096
    """The most tokens in a prompt and its completion."""
    preference: Literal["verifier", "random", "oracle"] = "verifier"
    """random ignores the completions, as a control. oracle checks each step of a sums solution exactly."""
    evaluations: int = 9
    """Evenly spaced, after one at the start. Each also writes a checkpoint."""
    loggers: tuple[Literal["tensorboard", "wandb"], ...] = ()
    seed: int = 0
    reward: GroupRewardConfig = field(default_factory=GroupRewardConfig)
    verifier: VerifierConfig = field(default_factory=lambda: VerifierConfig(rubric="math"))
    """With no model, the policy's starting checkpoint judges."""
    sums: SumsConfig = field(default_factory=SumsConfig)

    def __post_init__(self) -> None:
        for name in ("steps", "groups", "micro_batch", "new_tokens", "evaluations", "vllm_context"):
            check_int(name, getattr(self, name), 1)
        for name in ("eval_limit", "lora_rank", "seed"):
            check_int(name, getattr(self, name), 0)
        check_int("group_size", self.group_size, 2)
        check_number("vllm_memory", self.vllm_memory, 0.01, 1)
        if self.generation_batch is not None:
            check_int("generation_batch", self.generation_batch, self.group_size)
        if self.preference == "oracle" and self.task != "sums":
            raise ValueError("The oracle checks only the steps of the sums task")

    def batches(self, processes: int) -> tuple[int, int, int]:
        """One process's completions in a forward pass, in a call to generate, and in a step."""
        step, left_over = divmod(self.groups * self.group_size, processes)
        if left_over:
            raise ValueError(f"groups × group_size must divide among the {processes} processes")
        limit = step if self.vllm else self.generation_batch or step
        generated = max(n for n in range(1, limit + 1) if step % n == 0 and n * processes % self.group_size == 0)
        return largest_divisor(generated, self.micro_batch), generated, step


def largest_divisor(number: int, limit: int) -> int:
    """The largest batch, of at most `limit`, into which `number` items divide evenly."""
    return max(size for size in range(1, limit + 1) if number % size == 0)
