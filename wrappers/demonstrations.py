"""Record any policy's episodes as demonstrations, with their actions."""

import os
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray
from tqdm import trange

from verifier_rl.configs.checks import check_int
from verifier_rl.configs.fit import FIT_FRAMES
from verifier_rl.configs.verifier import VerifierConfig
from verifier_rl.rewards.data.read_rollouts import read_npz
from verifier_rl.rewards.progress.outcomes import Outcome
from verifier_rl.rewards.rollouts import Rollout
from verifier_rl.wrappers.frame_recorder import FrameRecorder
from verifier_rl.wrappers.task import NO_INSTRUCTION, Success, read_success
from verifier_rl.wrappers.views import Views, views_of

type Array = NDArray[Any]

_OBSERVATIONS = "observations"


class Predictor(Protocol):
    """A trained model, as Stable-Baselines3 has them."""

    def predict(self, observation: Any, *, deterministic: bool) -> tuple[Any, Any]:
        """An action, and a state that is not used."""


@dataclass(frozen=True, eq=False)
class Demonstration:
    """A rollout with all its actions, and its observations from the first to the last."""

    rollout: Rollout
    observations: Array | dict[str, Array]
    actions: Array

    @classmethod
    def load(cls, file: Path, frames: int) -> Self:
        """Read a file that `save` wrote, with at most this many frames."""
        rollout = read_npz(file, frames)
        with np.load(file) as archive:
            keyed = {name.partition(".")[2]: archive[name] for name in archive if name.startswith(_OBSERVATIONS)}
            if "actions" not in archive or not keyed:
                raise ValueError(f"{file} holds no actions and observations. Record it with record_demonstrations.")
            return cls(rollout, keyed.get("", keyed), archive["actions"])

    def save(self, file: Path) -> None:
        """Write the rollout's file, with `actions`, and `observations` or each `observations.KEY`."""
        seen = self.observations
        arrays = (
            {f"{_OBSERVATIONS}.{key}": x for key, x in seen.items()}
            if isinstance(seen, dict)
            else {_OBSERVATIONS: seen}
        )
        self.rollout.save(file, actions=self.actions, **arrays)


def record_demonstrations(
    env: gym.Env[Any, Any],
    policy: Callable[[Any], Any] | Predictor,
    out: str | os.PathLike[str],
    count: int = 10,
    *,
    task: str | None = None,
    success: Success | None = None,
    cameras: Sequence[str] | None = None,
    seed: int = 0,
) -> list[Rollout]:
    """Run a policy, and save each episode as an `.npz` file for `fit_verifier` and `add_demonstrations`.

    Args:
        env: Any env with a time limit, made with `render_mode="rgb_array"`.
        policy: A function from an observation to an action, or a model with `predict`.
        out: A folder. A file in it is never replaced.
        count: How many episodes.
        task: What the robot should do. By default, the env's `instruction`.
        success: A key of `info`, or a function of the observation and the info, that is true at the goal. By default,
            `info["is_success"]` or `info["success"]`.
        cameras: Images in the observation, or cameras of one of our envs, to record in place of `render()`.
        seed: That of the first episode. Each further one has the next.

    Returns:
        The rollouts, failures too.

    Example:
        ```python
        env = gym.make("MountainCar-v0", render_mode="rgb_array")
        record_demonstrations(env, lambda state: 2 * int(state[1] > 0), "demonstrations", task="reach the flag")
        ```
    """
    check_int("count", count, 1)
    if task is None and not env.has_wrapper_attr("instruction"):
        raise ValueError(NO_INSTRUCTION)
    files = [Path(out, f"episode-{seed + number:06d}.npz") for number in range(count)]
    if taken := next((file for file in files if file.exists()), None):
        raise ValueError(f"{taken} exists. Choose another folder, or another seed.")
    act = policy if callable(policy) else lambda observation: policy.predict(observation, deterministic=True)[0]
    views, rollouts = views_of(env, cameras, (), VerifierConfig.image_size), []
    for number in trange(count, desc="Recording", leave=False):
        demonstration = _episode(env, act, seed + number, task, success, views)
        if demonstration.rollout.success is None:
            raise ValueError("The env does not say whether an episode succeeded. Pass success=, a key or a function.")
        demonstration.save(files[number])
        rollouts.append(demonstration.rollout)
    return rollouts


def _episode(
    env: gym.Env[Any, Any],
    act: Callable[[Any], Any],
    seed: int,
    task: str | None,
    success: Success | None,
    views: Views,
) -> Demonstration:
    observation, _ = env.reset(seed=seed)
    observations, actions = [deepcopy(observation)], []
    outcome, recorder, over = Outcome(), FrameRecorder(env, FIT_FRAMES, views), False
    recorder.record(0, observation)
    while not over:
        actions.append(deepcopy(act(observation)))
        observation, reward, terminated, truncated, info = env.step(actions[-1])
        over = terminated or truncated
        outcome.add(float(reward), read_success(success, observation, info, over))
        observations.append(deepcopy(observation))
        recorder.record(len(actions), observation, last=over)
    steps, frames = recorder.frames()
    task = task or env.get_wrapper_attr("instruction")
    rollout = outcome.rollout(task, frames, steps, bool(terminated), cameras=views.cameras)
    if isinstance(observation, dict):
        keyed = {key: np.array([each[key] for each in observations]) for key in observation}
        return Demonstration(rollout, keyed, np.array(actions))
    return Demonstration(rollout, np.array(observations), np.array(actions))
