"""DSRL: the agent's action is the noise that a frozen flow policy starts from."""

from collections.abc import Sequence
from typing import Any, Protocol, SupportsFloat

import gymnasium as gym
import numpy as np
import PIL.Image
from gymnasium import spaces

from verifier_rl.configs.checks import check_choice, check_number
from verifier_rl.wrappers.chunks import ActionChunks, Cameras
from verifier_rl.wrappers.envs.base import Array, Observation
from verifier_rl.wrappers.live_args import RecordLiveArgs
from verifier_rl.wrappers.progress import ProgressReward

ACTOR_PIXELS = 64


class FlowPolicy(Protocol):
    """A frozen policy that turns noise into a chunk of actions."""

    horizon: int
    """Actions predicted per query."""
    steps: int
    """Actions run per query."""
    noise_size: int
    cameras: Sequence[str]
    """The env's cameras that it looks through."""

    def act(self, observations: Any, noise: Array, tasks: Sequence[str]) -> Array:
        """[batch, horizon, action size] for a batch of observations and [batch, horizon, noise_size] noise."""


def chunked(env: gym.Env[Any, Any], steps: int, cameras: Sequence[str]) -> gym.Env[Any, Any]:
    """The env as a flow policy meets it."""
    inner: Any = env
    while isinstance(inner, gym.Wrapper):
        if isinstance(inner, ProgressReward):
            raise ValueError("Wrap in the other order: ProgressReward(DSRL(env, policy), verifier)")
        inner = inner.env
    env = ActionChunks(env, steps)
    return Cameras(env, cameras) if cameras else env


class Steering:
    """What the agent sees and how its latent becomes actions, for one env or a batch of them."""

    def __init__(self, policy: FlowPolicy, observations: gym.Space[Any], latent: str, bound: float) -> None:
        check_choice("latent", latent, ("repeated", "full"))
        check_number("bound", bound, 1e-3)
        self.policy, self.observation_space = policy, observations
        size = policy.noise_size * (policy.horizon if latent == "full" else 1)
        self.action_space = spaces.Box(-bound, bound, (size,), np.float32)
        if policy.cameras:
            assert isinstance(observations, spaces.Dict)
            pixels = spaces.Box(0, 255, (ACTOR_PIXELS, ACTOR_PIXELS, 3), np.uint8)
            self.observation_space = spaces.Dict({"pixels": pixels, "state": observations["state"]})

    def chunks(self, observations: Observation | Array, latents: Array, tasks: Sequence[str]) -> Array:
        """The actions to run in each env: [envs, steps, action size]."""
        policy = self.policy
        noise = np.asarray(latents, np.float32).reshape(len(tasks), -1, policy.noise_size)
        noise = np.broadcast_to(noise, (len(tasks), policy.horizon, policy.noise_size)).copy()
        return policy.act(observations, noise, tasks)[:, : policy.steps]

    def view(self, observation: Any) -> Any:
        """Where the policy looks through cameras, the agent gets the first image, small, and the robot's state."""
        if not self.policy.cameras:
            return observation
        image = PIL.Image.fromarray(observation[self.policy.cameras[0]]).resize((ACTOR_PIXELS, ACTOR_PIXELS))
        return {"pixels": np.array(image), "state": observation["state"]}


class DSRL(gym.Wrapper[Any, Array, Any, Array], RecordLiveArgs):
    """Each step queries the policy once and runs a chunk of its actions, for a reward of -1, or 0 on success.

    Args:
        env: An env with continuous actions and a success flag in its info.
        policy: The frozen base policy.
        latent: One vector `repeated` over the policy's horizon, or the `full` noise.
        bound: The latent lies in [-bound, bound].

    Example:
        ```python
        env = gym.make("verifier_rl/Fetch-v0")
        env = ProgressReward(DSRL(env, clone_script(env, FlowConfig())), verifier)
        ```
    """

    def __init__(
        self, env: gym.Env[Any, Any], policy: FlowPolicy, *, latent: str = "repeated", bound: float = 1.0
    ) -> None:
        RecordLiveArgs.__init__(self, policy=policy, latent=latent, bound=bound)
        gym.Wrapper.__init__(self, env)
        self._chunked = chunked(env, policy.steps, policy.cameras)
        self._steering = Steering(policy, self._chunked.observation_space, latent, bound)
        self.action_space, self.observation_space = self._steering.action_space, self._steering.observation_space
        self._last: Any = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Begin an episode."""
        self._last, info = self._chunked.reset(seed=seed, options=options)
        return self._steering.view(self._last), info

    def step(self, action: Array) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """Run the chunk that this latent gives."""
        if (last := self._last) is None:
            raise gym.error.ResetNeeded("Call reset before step")
        batch = {key: value[None] for key, value in last.items()} if isinstance(last, dict) else last[None]
        task = self.get_wrapper_attr("instruction") if self.has_wrapper_attr("instruction") else ""
        chunk = self._steering.chunks(batch, action, [task])[0]
        self._last, reward, terminated, truncated, info = self._chunked.step(chunk)
        return self._steering.view(self._last), reward, terminated, truncated, info
