"""The scoring core and pure reward logic."""
