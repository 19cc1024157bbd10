"""The scoring core and pure reward logic."""

from verifier_rl.rewards.answers import check_answer

__all__ = ["check_answer"]
