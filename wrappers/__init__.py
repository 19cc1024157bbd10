"""Gymnasium envs and wrappers, and the base policies that DSRL steers."""
