"""Build the env, the base policy and the verifier that a robot run's settings name."""

import shutil
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from verifier_rl.configs.fit import FIT_FRAMES, FitConfig
from verifier_rl.configs.robot import RobotRun
from verifier_rl.experiments.runs.controls import Clock, HandWrittenReward, Oracle, StateFrames
from verifier_rl.experiments.runs.robot.replay import Replayable
from verifier_rl.rewards.progress.framewise import framewise_backend
from verifier_rl.rewards.protocols import ProgressVerifier
from verifier_rl.rewards.storage import cached, replacing
from verifier_rl.rewards.verifier import Verifier
from verifier_rl.trainers.vec_dsrl import VecDSRL
from verifier_rl.trainers.vec_progress import VecProgressReward
from verifier_rl.wrappers.chunks import HeldActions
from verifier_rl.wrappers.dsrl import FlowPolicy, chunked
from verifier_rl.wrappers.envs.metaworld import WithOffsets
from verifier_rl.wrappers.flow import SmallFlowPolicy, clone_script
from verifier_rl.wrappers.progress import ProgressReward
from verifier_rl.wrappers.scripted import scripted_rollouts
from verifier_rl.wrappers.task import Success, WithTask

type Env = gym.Env[Any, Any]
type MakeEnv = Callable[[], Env]
type MakeLearner = Callable[[VecEnv, int], BaseAlgorithm]
"""Makes an SB3 model, given its env and its seed."""

_DECIDE_THE_FIT = (
    *("env", "suite", "task", "camera", "vary", "episode_steps", "image_size"),
    *("fit_rollouts", "fit_layers", "seed", "verifier"),
)


@dataclass(frozen=True)
class RobotParts:
    """Your own parts, in place of those that the settings name. An env with no `policy` is trained by plain SAC."""

    make_env: MakeEnv | None = None
    policy: FlowPolicy | None = None
    verifier: ProgressVerifier | None = None
    task: str | None = None
    success: Success | None = None
    learner: MakeLearner | None = None

    def unused_settings(self, config: RobotRun) -> list[str]:
        """The settings that these parts replace. A run's record leaves them out."""
        unused = []
        if self.make_env is not None:
            unused += ["env", "suite", "task", "camera", "vary", "hold", "image_size", "flow"]
        if self.policy is not None:
            unused += ["policy", "chunk", "flow"]
        if self.verifier is not None:
            unused += ["verifier", "fit_rollouts", "fit_layers"]
        if self.learner is not None:
            unused += ["repeatable", "record", *(() if self.policy or config.policy or not self.make_env else ["sac"])]
        return unused

    def env_maker(self, config: RobotRun) -> MakeEnv:
        """What makes the run's env, below any base policy."""
        if self.make_env is None and self.task is None and self.success is None:
            return env_maker(config)
        make, limit = (self.make_env, config.episode_steps) if self.make_env else (env_maker(config), None)
        return partial(_described_env, make, self.task, self.success, limit)


class RobotSetup:
    """All of a run but its learner.

    Attributes:
        chunk: The env steps in one step of the learner.
        fit_steps: The env steps that the verifier's fit took, if its folder says.
    """

    def __init__(self, config: RobotRun, parts: RobotParts, out: Path, shared: Path) -> None:
        self._config, self.make_env, self.learner = config, parts.env_maker(config), parts.learner
        self.own_env = parts.make_env is not None
        plain = config.policy is None and (self.own_env or config.env == "metaworld")
        self.policy = parts.policy if parts.policy or plain else base_policy(config, shared)
        self._holds = config.env == "metaworld" and not self.own_env
        self.chunk = self.policy.steps if self.policy else config.hold if self._holds else 1
        self.verifier, self.fit_steps = parts.verifier, 0
        if self.verifier is None or config.reward != "verifier":
            fitted_in = out if self.own_env else shared  # The settings do not tell one user's env from another.
            self.verifier = build_verifier(config, self.make_env, out / "verifier", fitted_in)
        if isinstance(self.verifier, Verifier) and (backend := framewise_backend(self.verifier)):
            self.fit_steps = backend.manifest.env_steps

    def envs(self, count: int, rollouts: Path | None = None, *, filmed: bool = True) -> VecEnv:
        """The envs as the learner meets them. If they are `filmed`, each rollout is saved in `rollouts`."""
        config, policy = self._config, self.policy
        chunk = None if policy is None else (policy.steps, policy.cameras)
        verifier, per_step = self.verifier if filmed else None, self.learner is not None
        make = partial(_wrapped_env, self.make_env, config, chunk, self._holds, verifier, per_step, rollouts)
        makers: list[MakeEnv] = [partial(_replayable, make, f"env{index}", count > 1) for index in range(count)]
        venv: VecEnv = SubprocVecEnv(makers) if count > 1 else DummyVecEnv(makers)
        if per_step and verifier is not None:
            venv = VecProgressReward(
                venv, verifier, weight=config.weight, form=config.form, every=config.every, refit=config.refit
            )
        return VecDSRL(venv, policy, latent=config.sac.latent, bound=config.sac.bound) if policy else venv

    def wrapped(self, env: Env) -> Env:
        """One env with the run's reward, for a learner with no base policy."""
        return _wrapped_env(lambda: env, self._config, None, self._holds, self.verifier, False, None)


def env_maker(config: RobotRun) -> MakeEnv:
    """What makes the env that the settings name."""
    make = partial(gym.make, image_size=config.image_size, max_episode_steps=config.episode_steps)
    if config.env == "fetch":
        return partial(make, "verifier_rl:verifier_rl/Fetch-v0", camera=config.camera or "mosaic")
    if config.env == "metaworld":
        return partial(make, "verifier_rl:verifier_rl/MetaWorld-v0", task=config.task, vary=config.vary)
    return partial(make, "verifier_rl:verifier_rl/Libero-v0", suite=config.suite, task=config.task)


def first_demonstration_seed(config: RobotRun) -> int:
    """Far from the seeds of training and evaluation."""
    return 2_000_000 + 1000 * config.seed


def base_policy(config: RobotRun, shared: Path) -> FlowPolicy:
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


def build_verifier(config: RobotRun, make_env: MakeEnv, folder: Path, shared: Path) -> ProgressVerifier | None:
    """The run's verifier. One that it fits is kept in `folder`, and one seed's arms share a fit."""
    if config.reward != "verifier":
        controls: dict[str, ProgressVerifier] = {"clock": Clock(), "oracle": Oracle()}
        return controls.get(config.reward)
    from verifier_rl.rewards.backends.fitted.folder import MANIFEST

    settings = config.verifier
    if config.fit_rollouts and not Path(settings.model or "", MANIFEST).exists():
        if not (folder / MANIFEST).exists():
            alike = [getattr(config, name) for name in _DECIDE_THE_FIT]
            source = cached(shared / "fits/fit", alike, partial(_fit, config, make_env))
            shutil.rmtree(folder, ignore_errors=True)
            with replacing(folder) as copy:
                shutil.copytree(source, copy)
        settings = replace(settings, model=str(folder))
    return Verifier.from_config(settings)


def _fit(config: RobotRun, make_env: MakeEnv, folder: Path) -> None:
    from verifier_rl.trainers.fit import fit_verifier

    settings, seed = config.verifier, first_demonstration_seed(config)
    with make_env() as env:
        rollouts = scripted_rollouts(env, config.fit_rollouts, seed, FIT_FRAMES, faulty=config.env != "metaworld")
    fit = FitConfig(layers=config.fit_layers, seed=config.seed, device=settings.device, dtype=settings.dtype)
    with replacing(folder) as partial_folder:
        fit_verifier(rollouts, settings.model or "", partial_folder, fit)


def _wrapped_env(
    make_env: MakeEnv,
    config: RobotRun,
    chunk: tuple[int, Sequence[str]] | None,
    holds: bool,
    verifier: ProgressVerifier | None,
    per_step: bool,
    record: Path | None,
) -> Env:
    """One env below the base policy. `chunk` is the policy's steps and cameras: the policy stays in this process."""
    env = make_env()
    if chunk is not None:
        env = chunked(env, *chunk)
    elif holds:
        env = WithOffsets(HeldActions(env, config.hold))
    if config.reward == "dense":
        return HandWrittenReward(env, config.weight)
    if isinstance(verifier, Clock | Oracle):
        env = StateFrames(env)
    if verifier is None or per_step:
        return env
    return ProgressReward(env, verifier, weight=config.weight, form=config.form, frames=config.frames, record=record)


def _described_env(make: MakeEnv, task: str | None, success: Success | None, limit: int | None) -> Env:
    env = make() if limit is None else gym.wrappers.TimeLimit(make(), limit)
    return WithTask(env, task, success)


def _replayable(make: MakeEnv, name: str, in_worker: bool) -> Env:
    """A stop signal may reach the whole process group, and workers must last until the checkpoint."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2) if in_worker else ():
        signal.signal(number, signal.SIG_IGN)
    return Replayable(make(), name)
