"""Settings for fitting a verifier, and for auditing one."""

from dataclasses import dataclass
from typing import Literal, get_args

from verifier_rl.configs.checks import check_choice, check_int, check_number
from verifier_rl.configs.verifier import Precision

FIT_FRAMES = 32
"""Frames taken from each rollout that is labelled by its time order."""

PIXELS = "pixels"
"""In place of a model's name: fit the head on raw pixels."""

Combine = Literal["min", "product", "mean", "mean-log", "last"]
Method = Literal["readout", "lora"]
Loss = Literal["bradley-terry", "cross-entropy"]


@dataclass(frozen=True)
class FitConfig:
    """How a small model is adapted."""

    method: Method = "readout"
    """readout fits a linear head on the frozen model. lora trains a LoRA adapter with that head."""
    loss: Loss = "bradley-terry"
    """For outcome labels. Bradley–Terry needs problems with right and wrong answers, and otherwise gives way."""
    combine: Combine = "min"
    """For step labels: how the steps' scores make a whole solution's."""
    layers: int | None = None
    """How many of the model's first layers run. Unset: a sixth of a vision tower, or five sixths of a decoder."""
    image_size: int = 128
    """Frames are resized to this square."""
    wordings: tuple[str, ...] = ()
    """For rollouts: instructions that all mean one task. They share a head, and the verifier takes each."""
    folds: int = 5
    """Each is held out in turn, to choose the penalty and to calibrate. LoRA holds out only the first."""
    lora_rank: int = 8
    lora_epochs: int = 2
    lora_learning_rate: float = 3e-4
    seed: int = 0
    device: str = "auto"
    dtype: Precision = "auto"

    def __post_init__(self) -> None:
        if isinstance(self.wordings, str):
            raise TypeError("wordings must be a list of instructions, not a single string")
        for name, choices in {"method": Method, "loss": Loss, "combine": Combine}.items():
            check_choice(name, getattr(self, name), get_args(choices))
        for name, low in {"image_size": 32, "folds": 2, "lora_rank": 1, "lora_epochs": 1, "seed": 0}.items():
            check_int(name, getattr(self, name), low)
        if self.layers is not None:
            check_int("layers", self.layers, 1)


@dataclass(frozen=True)
class AuditConfig:
    """How much is audited."""

    limit: int = 60
    """Rollouts or problems, drawn at random. 0 takes all."""
    frames: int = 10
    """Scored per rollout."""
    probes: int = 12
    """Rollouts or problems that are also scored in tampered forms."""
    false_positive_rate: float = 0.05
    """The share of failures that the reported success threshold lets through."""
    search_episodes: int = 40
    """Given an env: the episodes in which to search for a failure that scores like a success."""
    refit: bool = True
    """Whether training will refit a fitted verifier. The search then excuses an exploit that a refit removes."""
    sweep: bool = False
    """Also measure accuracy and cost at other granularities, repeats and criteria, with analysis, and when discrete."""
    sample_seed: int = 0

    def __post_init__(self) -> None:
        for name, low in {"limit": 0, "frames": 3, "probes": 1, "search_episodes": 1, "sample_seed": 0}.items():
            check_int(name, getattr(self, name), low)
        check_number("false_positive_rate", self.false_positive_rate, 0, 1)
