"""Refuse, before any training, a run that could not do what its settings say."""

from contextlib import closing

from gymnasium import spaces

from verifier_rl.configs.fit import PIXELS
from verifier_rl.configs.robot import RobotRun
from verifier_rl.experiments.runs.robot.setup import RobotParts
from verifier_rl.wrappers.envs.fetch import FetchEnv
from verifier_rl.wrappers.reward_spec import expected_frames
from verifier_rl.wrappers.task import NO_INSTRUCTION
from verifier_rl.wrappers.views import views_of


def check_parts(config: RobotRun, parts: RobotParts) -> None:
    """Check the user's own parts against one arm's settings."""
    if parts.verifier is not None and config.reward == "verifier" and config.verifier.model == PIXELS:
        raise ValueError("The pixels arm fits its own verifier, and would use the one that you passed")
    if parts.learner is not None and (config.demos or config.form == "paper" or config.reward == "clock"):
        raise ValueError("Your own learner is rewarded at each step, so demos, paper and clock cannot run with it")
    if parts.learner is None and config.every > 1:
        raise ValueError("every applies only to your own learner=. Ours is given a number of frames per episode.")
    if parts.make_env is None:
        return
    if config.demos or config.reward == "dense":
        raise ValueError("The demos and dense arms work only on the built-in Meta-World, not with make_env")
    with closing(parts.env_maker(config)()) as env:
        if config.reward == "oracle" and not isinstance(env.unwrapped, FetchEnv):
            raise ValueError(f"The oracle reads the state of verifier_rl/Fetch-v0, not of {env.unwrapped}")
        if parts.learner is None and not isinstance(env.action_space, spaces.Box):
            raise ValueError(f"SAC needs continuous actions, not {env.action_space}. Pass your own learner=.")
        if config.reward != "sparse" and not env.has_wrapper_attr("instruction"):
            raise ValueError(NO_INSTRUCTION)
        if config.reward == "verifier" and parts.verifier is not None:
            views_of(env, None, *expected_frames(parts.verifier, None))
