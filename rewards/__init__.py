"""The scoring core and pure reward logic."""

from verifier_rl.rewards.answers.checking import check_answer

__all__ = ["check_answer"]
