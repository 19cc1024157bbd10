"""Scripted controllers, whose demonstrations fit a verifier or train the small flow policy."""

import warnings
from collections.abc import Generator, Iterator
from itertools import cycle
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from tqdm import trange

from verifier_rl.rewards.rollouts import Rollout
from verifier_rl.rewards.scoring.evidence import Floats
from verifier_rl.wrappers.envs.base import Array, Observation
from verifier_rl.wrappers.envs.fetch import FetchEnv
from verifier_rl.wrappers.envs.libero import LiberoEnv
from verifier_rl.wrappers.envs.metaworld import MetaWorldEnv
from verifier_rl.wrappers.frame_recorder import FrameRecorder

Fault = Literal["miss", "drop", "wrong"]
Script = Generator[Floats, Any]
"""Yields an action, and is sent the next observation."""

ROLLOUT_NOISE = 0.1
_DRIFT_STEPS = 5


def script(
    env: gym.Env[Any, Array], observation: Any, seed: int, noise: float = 0.0, fault: Fault | None = None
) -> Script:
    """The controller for an env that has just been reset.

    `noise` is the deviation of a push on the action, redrawn every few steps. A `fault` makes the script grasp beside
    the object, let go of it on the way, or (in LIBERO) take another one.
    """
    rng, base = np.random.default_rng(seed), env.unwrapped
    if isinstance(base, FetchEnv):
        steady, pushed = _fetch(observation, rng, fault), [1, 1, 1, 1]
    elif isinstance(base, LiberoEnv):
        steady, pushed = _libero(base, observation, rng, fault), [1, 1, 1, 0, 0, 0, 0]
    elif isinstance(base, MetaWorldEnv):
        steady, pushed = _metaworld(base, observation, rng, fault), [1, 1, 1, 0]
    else:
        raise ValueError(f"There is no scripted controller for {base}")
    action = next(steady)
    while True:
        push = rng.normal(0, noise, len(pushed)) * pushed
        for _ in range(_DRIFT_STEPS):
            action = steady.send((yield np.clip(np.clip(action, -1, 1) + push, -1, 1)))


def demonstrate[Obs](
    env: gym.Env[Obs, Array],
    seed: int,
    noise: float = 0.0,
    fault: Fault | None = None,
    recorder: FrameRecorder | None = None,
) -> Iterator[tuple[Obs, Floats, dict[str, Any]]]:
    """Run one episode of the `script`, yielding each observation, the action taken there and the resulting info."""
    observation, _ = env.reset(seed=seed)
    controller = script(env, observation, seed, noise, fault)
    action, step = next(controller), 0
    if recorder:
        recorder.record(0)
    while True:
        following, _, terminated, truncated, info = env.step(action)
        if recorder:
            recorder.record(step + 1)
        yield observation, action, info
        if terminated or truncated:
            return
        observation, step = following, step + 1
        action = controller.send(observation)


def scripted_rollouts(
    env: gym.Env[Any, Array], count: int, seed: int, frames: int, *, faulty: bool = True
) -> list[Rollout]:
    """Lightly disturbed episodes, each labelled by the simulator. If `faulty`, three in ten are given a fault."""
    faults: Iterator[Fault] = cycle(
        ["wrong", "miss", "drop"] if isinstance(env.unwrapped, LiberoEnv) else ["miss", "drop"]
    )
    rollouts = []
    for index in trange(count, desc="Scripted rollouts", leave=False):
        fault = next(faults) if faulty and index % 10 in (2, 5, 8) else None
        recorder = FrameRecorder(env, frames)
        episode = demonstrate(env, seed + index, ROLLOUT_NOISE, fault, recorder)
        rewards = [float(info["is_success"]) for *_, info in episode]
        steps, pictures = recorder.frames()
        task, success = env.get_wrapper_attr("instruction"), bool(rewards[-1])
        name = f"{seed + index}-{fault or 'clean'}"
        rollouts.append(Rollout(task, pictures, success, steps, np.array(rewards), success, name))
    return rollouts


def _beside(rng: np.random.Generator, distance: float) -> Floats:
    angle = rng.uniform(0, 2 * np.pi)
    return np.array([distance * np.cos(angle), distance * np.sin(angle), 0])


def _steady(offset: Floats) -> Floats:
    """Towards the offset at an even pace, slowing only for the last three centimetres."""
    return 0.6 * offset / max(float(np.linalg.norm(offset)), 0.03)


def _fetch(observation: Observation, rng: np.random.Generator, fault: Fault | None) -> Script:
    if fault == "wrong":
        raise ValueError("Fetch has only one object")
    error = _beside(rng, 0.09 * (fault == "miss"))
    carried = 0
    while True:
        block, goal, fingers = np.split(observation["state"][3:], [3, 6])
        block = block + error
        if fault == "drop" and carried > 1:
            action = [*_steady(goal), 1]
        elif np.linalg.norm(block) < 0.025 and fingers.sum() < 0.056:
            action, carried = [*_steady(goal - block), -1], carried + 1
        elif np.linalg.norm(block) < 0.018:
            action = [*_steady(block), -1]
        else:
            action = [*_steady(block + np.array([0, 0, min(0.06, np.linalg.norm(block[:2]))])), 1]
        observation = yield np.array(action)


def _libero(env: LiberoEnv, observation: Observation, rng: np.random.Generator, fault: Fault | None) -> Script:
    """Waypoints for tasks that put one upright object into a container."""
    places = dict(zip(env.object_names, observation["objects"].reshape(-1, 3), strict=True))
    wanted = env.inner.obj_of_interest
    if len(wanted) != 2 or not set(wanted) <= set(places):
        raise ValueError(f"The scripted controller puts one object into a container, and cannot {env.instruction!r}")
    name = str(rng.choice([name for name in places if name not in wanted])) if fault == "wrong" else wanted[0]
    grasp = places[name] + [0, 0, 0.03 if name == wanted[0] else 0.005] + _beside(rng, 0.07 * (fault == "miss"))
    lifted = grasp + np.array([0, 0, 0.22])
    over = np.array([*places[wanted[1]][:2], lifted[2]])
    release = lifted + (over - lifted) * rng.uniform(0, 0.4) if fault == "drop" else over - [0, 0, 0.1]
    waypoints = [(grasp + np.array([0, 0, 0.1]), -1, 0), (grasp, -1, 0), (grasp, 1, 10), (lifted, 1, 0)]
    waypoints += [(release, 1, 0)] if fault == "drop" else [(over, 1, 0), (release, 1, 0)]
    waypoints += [(release, -1, 15)]
    for target, grip, wait in waypoints:
        for step in range(60):
            offset = target - observation["state"][:3]
            if step >= wait and np.linalg.norm(offset) < 0.015:
                break
            observation = yield np.array([*(12 * offset), 0, 0, 0, grip])
    while True:
        observation = yield np.array([*(12 * (over - observation["state"][:3])), 0, 0, 0, -1])


def _metaworld(env: MetaWorldEnv, observation: Array, rng: np.random.Generator, fault: Fault | None) -> Script:
    """Meta-World's own expert. To miss, it misjudges where its hand is. To drop, it withdraws after a while."""
    from metaworld.policies import ENV_POLICY_MAP

    if fault == "wrong":
        raise ValueError("Meta-World's experts can only miss or drop")
    expert, error = ENV_POLICY_MAP[f"{env.task}-v3"](), _beside(rng, 0.12 * (fault == "miss"))
    steps_left = rng.integers(15, 40) if fault == "drop" else np.inf
    while steps_left:
        believed = observation.astype(float)
        believed[:3] += error
        with warnings.catch_warnings(action="ignore"):  # It warns whenever its action is to be clipped.
            action = expert.get_action(believed)
        observation = yield action
        steps_left -= 1
    while True:
        yield np.array([0, -0.1, 0.2, -1])
