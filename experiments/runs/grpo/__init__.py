"""One GRPO run, on MATH or on a toy task."""
