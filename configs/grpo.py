"""Settings of a GRPO run."""

from dataclasses import dataclass, field
from typing import Literal

from verifier_rl.configs.checks import check_int
from verifier_rl.configs.group_reward import GroupRewardConfig
from verifier_rl.configs.verifier import VerifierConfig


@dataclass(frozen=True)
class GrpoRun:
    """GRPO on problems with gold answers."""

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
    new_tokens: int = 512
    temperature: float = 1.0
    learning_rate: float = 2e-5
    lora_rank: int = 32
    """0 trains all the weights."""
    vllm: bool = False
    """Generate with vLLM on the training GPUs."""
    preference: Literal["verifier", "random"] = "verifier"
    """random ignores the completions, as a control."""
    evaluations: int = 9
    """Evenly spaced, after one at the start. Each also writes a checkpoint."""
    loggers: tuple[Literal["tensorboard", "wandb"], ...] = ()
    seed: int = 0
    reward: GroupRewardConfig = field(default_factory=GroupRewardConfig)
    verifier: VerifierConfig = field(default_factory=lambda: VerifierConfig(rubric="math"))
    """With no model, the policy's starting checkpoint judges."""

    def __post_init__(self) -> None:
        for name in ("steps", "groups", "micro_batch", "new_tokens", "evaluations"):
            check_int(name, getattr(self, name), 1)
        for name in ("eval_limit", "lora_rank", "seed"):
            check_int(name, getattr(self, name), 0)
        check_int("group_size", self.group_size, 2)
