"""A small flow-matching policy, so that DSRL runs where π0's weights are absent."""

import json
from collections.abc import Sequence
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from tqdm import trange

from verifier_rl.configs.robot import FlowConfig
from verifier_rl.rewards.storage import check_version, replacing
from verifier_rl.wrappers.envs.base import Array, Observation
from verifier_rl.wrappers.scripted import demonstrate

FORMAT_VERSION = 1
_EULER_STEPS = 8
_WIDTH = 256


class SmallFlowPolicy(nn.Module):
    """An MLP that carries Gaussian noise to a chunk of actions, given the env's state."""

    cameras: Sequence[str] = ()
    centre: Tensor
    scale: Tensor

    def __init__(self, keys: Sequence[str], inputs: int, horizon: int, noise_size: int) -> None:
        super().__init__()
        self.keys, self.horizon, self.steps, self.noise_size = list(keys), horizon, horizon, noise_size
        self.register_buffer("centre", torch.zeros(inputs))
        self.register_buffer("scale", torch.ones(inputs))
        chunk = horizon * noise_size
        layers = [nn.Linear(inputs + chunk + 1, _WIDTH), nn.Linear(_WIDTH, _WIDTH), nn.Linear(_WIDTH, _WIDTH)]
        self.net = nn.Sequential(*(part for layer in layers for part in (layer, nn.SiLU())), nn.Linear(_WIDTH, chunk))

    def forward(self, state: Tensor, point: Tensor, time: Tensor) -> Tensor:
        """The chunk that the flow through `point` at `time` is expected to end at."""
        chunk: Tensor = self.net(torch.cat([(state - self.centre) / self.scale, point, time], dim=1))
        return chunk

    @torch.no_grad()
    def act(self, observations: Observation, noise: Array, tasks: Sequence[str]) -> Array:
        """Follow the flow from each noise to its chunk of actions."""
        state = torch.as_tensor(np.concatenate([observations[key] for key in self.keys], axis=1))
        point = torch.as_tensor(noise, dtype=torch.float32).flatten(1)
        for step in range(_EULER_STEPS):
            time = torch.full((len(point), 1), step / _EULER_STEPS)
            point = point + (self(state, point, time) - point) / (_EULER_STEPS - step)
        return point.clamp(-1, 1).reshape(noise.shape).numpy()

    def save(self, path: Path) -> None:
        """Write a safetensors file."""
        shape = json.dumps([self.keys, len(self.centre), self.horizon, self.noise_size])
        with replacing(path) as partial:
            save_file(self.state_dict(), partial, {"format_version": str(FORMAT_VERSION), "shape": shape})

    @classmethod
    def load(cls, path: Path) -> SmallFlowPolicy:
        """Read a file that `save` wrote."""
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            check_version(path, int(metadata.get("format_version", 0)), FORMAT_VERSION)
            policy = cls(*json.loads(metadata["shape"]))
            policy.load_state_dict({key: file.get_tensor(key) for key in file.keys()})  # noqa: SIM118
        return policy


def clone_script(env: gym.Env[Observation, Array], config: FlowConfig) -> SmallFlowPolicy:
    """Record noisy scripted demonstrations in `env`, and fit a flow policy to their chunks of actions."""
    states, chunks = [], []
    for episode in trange(config.demonstrations, desc="Demonstrations", leave=False):
        observations, actions, _ = zip(*demonstrate(env, config.seed + episode, config.noise), strict=True)
        keys = sorted(observations[0])
        states.append([np.concatenate([observation[key] for key in keys]) for observation in observations])
        ahead = np.arange(len(actions))[:, None] + np.arange(config.horizon)
        chunks.append(np.array(actions)[ahead.clip(max=len(actions) - 1)])
    state, chunk = (torch.as_tensor(np.concatenate(rows), dtype=torch.float32) for rows in (states, chunks))

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(config.seed)
        policy = SmallFlowPolicy(keys, state.shape[1], *chunk.shape[1:])
        policy.centre, policy.scale = state.mean(0), state.std(0).clamp(min=0.02)
        optimiser = torch.optim.AdamW(policy.parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=config.updates)
        for _ in trange(config.updates, desc="Flow policy", leave=False):
            rows = torch.randint(len(state), (256,))
            target, time = chunk[rows].flatten(1), torch.rand(len(rows), 1)
            point = torch.lerp(torch.randn_like(target), target, time)
            optimiser.zero_grad()
            nn.functional.mse_loss(policy(state[rows], point, time), target).backward()
            optimiser.step()
            schedule.step()
    return policy.eval()
