"""Settings of the reward for a group of completions."""

from dataclasses import dataclass

from verifier_rl.configs.checks import check_int, check_number


@dataclass(frozen=True)
class GroupRewardConfig:
    """Reward = correct + format_weight × (format − 1) + weight × standardised preference."""

    weight: float = 0.1
    """The paper's β. At 0 no verifier is loaded."""
    fade_steps: int | None = None
    """The weight falls to 0 in a straight line over this many training steps, before the policy can learn the
    verifier's blind spots. Unset: it stays."""
    format_weight: float = 0.1
    min_spread: float = 0.02
    """Scores are divided by their deviation or by this, whichever is larger, so that noise is not amplified."""
    only_ties: bool = False
    """Judge only the groups whose answers are all equally right."""
    gold: str | None = None
    """The column with the gold answer. Unset: the first of answer, solution, ground_truth, final_answer and gold."""
    open_ended: bool = False
    """The tasks have no checkable answer. The reward is then the preference, less format_weight for being cut off."""
    reference: str | None = None
    """A column with a reference solution to show to the verifier."""
    settle_unknown: bool = False
    """Where the rules cannot read the gold, let the verifier say whether an answer matches it."""
    group_size: int | None = None
    """Needed only where no trainer says it."""
    advantage_epsilon: float | None = None
    """For a trainer that cannot be inspected and divides by a group's deviation plus this. AsyncGRPOTrainer: 1e-8."""

    def __post_init__(self) -> None:
        for name in ("weight", "format_weight", "min_spread"):
            check_number(name, getattr(self, name), 0)
        for name in ("group_size", "fade_steps"):
            if getattr(self, name) is not None:
                check_int(name, getattr(self, name), 1)
        if self.open_ended and (self.gold or self.settle_unknown):
            raise ValueError("open_ended tasks have no gold. To show the verifier a column, name it as reference.")
        if self.advantage_epsilon is not None:
            check_number("advantage_epsilon", self.advantage_epsilon, 0)
