"""The MuJoCo envs that the package registers."""
