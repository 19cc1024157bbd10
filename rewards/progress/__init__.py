"""From a rollout's progress curve to a reward for each step."""
