"""Glue for Stable-Baselines3 and TRL, one training run for each, and fitting."""
