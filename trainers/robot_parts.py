"""Build the env, the base policy and the verifier that a robot run's settings name."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym

from verifier_rl.configs.fit import FIT_FRAMES, FitConfig
from verifier_rl.configs.robot import RobotRun
from verifier_rl.rewards.evidence import digest
from verifier_rl.rewards.verifier import Verifier
from verifier_rl.trainers.controls import Clock, Oracle, StateFrames
from verifier_rl.wrappers.dsrl import chunked
from verifier_rl.wrappers.flow import SmallFlowPolicy, clone_script
from verifier_rl.wrappers.progress import ProgressReward
from verifier_rl.wrappers.scripted import scripted_rollouts

MakeEnv = Callable[[], gym.Env[Any, Any]]

_FIT_SEEDS = 2_000_000
"""Far from the seeds of training and evaluation."""


@dataclass(frozen=True)
class RobotParts:
    """Your own parts, in place of those that the settings name. An env with no `policy` is trained by plain SAC."""

    make_env: MakeEnv | None = None
    policy: Any = None
    verifier: Any = None


def env_maker(config: RobotRun) -> MakeEnv:
    if config.env == "fetch":
        return partial(gym.make, "verifier_rl:verifier_rl/Fetch-v0", image_size=config.image_size)
    name = "verifier_rl:verifier_rl/Libero-v0"
    return partial(gym.make, name, suite=config.suite, task=config.task, image_size=config.image_size)


def base_policy(config: RobotRun, shared: Path) -> Any:
    """A cloned policy is kept in `shared`, so that the runs of a comparison clone it once."""
    if config.policy is not None and not config.policy.endswith(".safetensors"):
        from verifier_rl.wrappers.pi0 import LeRobotPi0

        return LeRobotPi0.load(config.policy, steps=config.chunk)
    name = f"policy-{digest((repr((config.env, config.suite, config.task, config.flow)),)) % 16**8:08x}.safetensors"
    path = Path(config.policy or shared / name)
    if config.policy is None and not path.exists():
        with env_maker(config)() as env:
            clone_script(env, config.flow).save(path)
    return SmallFlowPolicy.load(path)


def build_verifier(config: RobotRun, make_env: MakeEnv, folder: Path) -> tuple[Any, int]:
    """The verifier, and the env steps that fitting it took just now."""
    if config.reward != "verifier":
        if config.reward == "oracle" and config.env != "fetch":
            raise ValueError("The oracle reads only Fetch's state")
        return {"sparse": None, "clock": Clock(), "oracle": Oracle()}[config.reward], 0
    from verifier_rl.rewards.backends.fitted import MANIFEST

    settings, steps = config.verifier, 0
    if config.fit_rollouts and not Path(settings.model or "", MANIFEST).exists():
        from verifier_rl.trainers.fit import fit_verifier

        if not (folder / MANIFEST).exists():
            with make_env() as env:
                rollouts = scripted_rollouts(env, config.fit_rollouts, _FIT_SEEDS + 1000 * config.seed, FIT_FRAMES)
            fit = FitConfig(seed=config.seed, device=settings.device, dtype=settings.dtype)
            fit_verifier(rollouts, settings.model or "", folder, fit)
            steps = sum(len(rollout.env_rewards) for rollout in rollouts)
        settings = replace(settings, model=str(folder))
    return Verifier.from_config(settings), steps


def wrapped_env(
    make_env: MakeEnv, config: RobotRun, chunk: tuple[int, Any] | None, verifier: Any, record: Path | None
) -> gym.Env[Any, Any]:
    """One env below the base policy. `chunk` is the policy's steps and cameras: the policy stays in this process."""
    env = make_env() if chunk is None else chunked(make_env(), *chunk)
    if verifier is None:
        return env
    return ProgressReward(
        StateFrames(env) if isinstance(verifier, Clock | Oracle) else env,
        verifier,
        weight=config.weight,
        form=config.form,
        gamma=config.sac.discount ** (chunk[0] if chunk else 1),
        frames=config.frames,
        record=record,
    )
