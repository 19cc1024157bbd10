"""Build the env, the base policy and the verifier that a robot run's settings name."""

import signal
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from verifier_rl.configs.fit import FIT_FRAMES, FitConfig
from verifier_rl.configs.robot import RobotRun
from verifier_rl.experiments.runs.controls import Clock, Oracle, StateFrames
from verifier_rl.rewards.storage import cached
from verifier_rl.rewards.verifier import Verifier
from verifier_rl.trainers.vec_dsrl import VecDSRL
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


class RobotSetup:
    """All of a run but its learner."""

    def __init__(self, config: RobotRun, parts: RobotParts, out: Path, shared: Path) -> None:
        self._config, self._make_env = config, parts.make_env or env_maker(config)
        self.policy = parts.policy if parts.policy or parts.make_env else base_policy(config, shared)
        self.chunk: int = self.policy.steps if self.policy else 1
        self.verifier, self.fit_steps = parts.verifier, 0
        if self.verifier is None or config.reward != "verifier":
            self.verifier, self.fit_steps = build_verifier(config, self._make_env, out / "verifier")

    def envs(self, count: int, rollouts: Path | None = None, *, filmed: bool = True) -> VecEnv:
        config, policy = self._config, self.policy
        chunk = policy and (policy.steps, policy.cameras)
        make = partial(_wrapped_env, self._make_env, config, chunk, self.verifier if filmed else None, rollouts)
        venv = SubprocVecEnv([partial(_in_worker, make)] * count) if count > 1 else DummyVecEnv([make])
        return VecDSRL(venv, policy, latent=config.sac.latent, bound=config.sac.bound) if policy else venv


def env_maker(config: RobotRun) -> MakeEnv:
    make = partial(gym.make, image_size=config.image_size, max_episode_steps=config.episode_steps)
    if config.env == "fetch":
        return partial(make, "verifier_rl:verifier_rl/Fetch-v0")
    return partial(make, "verifier_rl:verifier_rl/Libero-v0", suite=config.suite, task=config.task)


def base_policy(config: RobotRun, shared: Path) -> Any:
    """A cloned policy is kept in `shared`, so that the runs of a comparison clone it once."""
    if config.policy is not None and not config.policy.endswith(".safetensors"):
        from verifier_rl.wrappers.pi0 import LeRobotPi0

        return LeRobotPi0.load(config.policy, steps=config.chunk)
    if config.policy is not None:
        return SmallFlowPolicy.load(Path(config.policy))

    def clone(path: Path) -> None:
        with env_maker(replace(config, episode_steps=None))() as env:
            clone_script(env, config.flow).save(path)

    settings = config.env, config.suite, config.task, config.flow
    return SmallFlowPolicy.load(cached(shared / "policy.safetensors", settings, clone))


def build_verifier(config: RobotRun, make_env: MakeEnv, folder: Path) -> tuple[Any, int]:
    """The verifier, and the env steps that fitting it took just now."""
    if config.reward != "verifier":
        if config.reward == "oracle" and config.env != "fetch":
            raise ValueError("The oracle reads only Fetch's state")
        return {"sparse": None, "clock": Clock(), "oracle": Oracle()}[config.reward], 0
    from verifier_rl.rewards.backends.fitted.backend import MANIFEST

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


def _wrapped_env(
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
        frames=config.frames,
        record=record,
    )


def _in_worker(make: MakeEnv) -> gym.Env[Any, Any]:
    """Ctrl-C reaches the whole process group, and the workers must finish the step before the checkpoint."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    return make()
