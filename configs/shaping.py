"""Settings of the reward that a progress curve adds."""

from dataclasses import dataclass
from typing import Literal, get_args

from verifier_rl.configs.checks import check_choice, check_int, check_number

Form = Literal["cost", "paper", "paper-all", "potential"]

REFIT_INTERVAL = 5
"""The fewest episodes between two refits of a fitted verifier."""


@dataclass(frozen=True)
class ShapingConfig:
    """How progress ρ becomes reward."""

    weight: float = 1.0
    """The paper's λ."""
    form: Form = "cost"
    """cost: add weight × (ρ − 1) to every rollout. paper: add weight × ρ to successful ones; paper-all: to all.
    potential: add weight × (γρ′ − ρ)."""
    gamma: float = 0.99
    """The trainer's discount per step of the wrapped env."""
    frames: int = 10
    """Frames scored per rollout."""

    def __post_init__(self) -> None:
        check_number("weight", self.weight, 0)
        check_choice("form", self.form, get_args(Form))
        check_number("gamma", self.gamma, 0, 1)
        check_int("frames", self.frames, 2, 1024)
        if self.gamma == 1 and self.form == "cost":
            raise ValueError("gamma must be below 1: a failed ending is charged for staying where it is for ever")
