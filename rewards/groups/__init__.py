"""The reward for a group of completions, for any trainer."""
