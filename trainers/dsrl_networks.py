"""DSRL's actor and critics, for Stable-Baselines3."""

from itertools import pairwise
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.preprocessing import is_image_space, preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.sac.policies import SACPolicy
from torch import Tensor, nn

_IMAGE_FEATURES = 50
_SHIFT = 4
_LEAST_SPREAD = 0.02
"""So that an object which stood still during the warm-up does not swamp the rest once it moves."""
_VALUE_RANGE = 3
"""From never succeeding to succeeding at once, in units of a critic's last layer."""


class Encoder(BaseFeaturesExtractor):
    """A small CNN for each image, joined with the other entries, which are standardised."""

    centre: Tensor
    spread: Tensor

    def __init__(self, observation_space: spaces.Space[Any]) -> None:
        entries = observation_space.spaces if isinstance(observation_space, spaces.Dict) else {"": observation_space}
        images = [key for key, space in entries.items() if is_image_space(space)]
        size = sum(spaces.flatdim(space) for key, space in entries.items() if key not in images)
        super().__init__(observation_space, size + _IMAGE_FEATURES * len(images))
        self.image_keys, self.state_keys = images, [key for key in entries if key not in images]
        self.cnns = nn.ModuleList(_cnn(entries[key]) for key in images)
        self.register_buffer("centre", torch.zeros(size))
        self.register_buffer("spread", torch.ones(size))

    def standardise(self, observations: PyTorchObs) -> None:
        """Centre and scale the entries that are not images as in this batch."""
        if self.state_keys:
            state = self._state(observations).float()
            self.centre, self.spread = state.mean(0), state.std(0).clamp(min=_LEAST_SPREAD)

    def forward(self, observations: PyTorchObs) -> Tensor:
        """[batch, features]."""
        parts = [cnn(_entry(observations, key)) for key, cnn in zip(self.image_keys, self.cnns, strict=True)]
        if self.state_keys:
            parts.append((self._state(observations) - self.centre) / self.spread)
        return torch.cat(parts, dim=1)

    def _state(self, observations: PyTorchObs) -> Tensor:
        return torch.cat([_entry(observations, key).flatten(1) for key in self.state_keys], dim=1)


class EnsembleCritic(BaseModel):
    """Layer-normalised MLPs that run as one batched matrix product per layer."""

    centre: Tensor
    spread: Tensor

    def __init__(self, features_dim: int, net_arch: list[int], n_critics: int, **settings: Any) -> None:
        used = ("observation_space", "action_space", "features_extractor", "normalize_images")
        super().__init__(**{name: settings[name] for name in used})
        self._layers = []  # A ParameterList takes longer to walk than these small layers take to run.
        for n, (a, b) in enumerate(pairwise([features_dim + spaces.flatdim(self.action_space), *net_arch, 1])):
            self.register_parameter(f"weight{n}", nn.Parameter(torch.empty(n_critics, a, b).uniform_(-1, 1) / a**0.5))
            self.register_parameter(f"bias{n}", nn.Parameter(torch.zeros(n_critics, 1, b)))
            self._layers.append((f"weight{n}", f"bias{n}"))
        self._count = n_critics
        self.register_buffer("centre", torch.zeros(()))
        self.register_buffer("spread", torch.ones(()))

    def forward(self, obs: PyTorchObs, actions: Tensor) -> Tensor:
        """[critics, batch, 1]."""
        assert self.features_extractor is not None
        hidden = torch.cat([self.extract_features(obs, self.features_extractor), actions], dim=1)
        hidden = hidden.expand(self._count, -1, -1)
        for layer, (weight, bias) in enumerate(self._layers):
            if layer:
                hidden = torch.layer_norm(hidden, hidden.shape[-1:]).relu()
            hidden = torch.baddbmm(getattr(self, bias), hidden, getattr(self, weight))
        return torch.addcmul(self.centre, hidden, self.spread)


class DsrlPolicy(SACPolicy):
    """SAC's actor and an `EnsembleCritic`, each on an `Encoder`."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        defaults: dict[str, Any] = {
            "features_extractor_class": Encoder,
            "optimizer_kwargs": {"fused": True, "decoupled_weight_decay": True},
        }
        super().__init__(*arguments, **defaults | settings)

    def make_actor(self, features_extractor: BaseFeaturesExtractor | None = None) -> Any:
        """It starts by steering nowhere, whatever its seed."""
        actor: Any = super().make_actor(features_extractor)
        for weight in (*actor.mu.parameters(), *actor.log_std.parameters()):
            weight.data *= 0.01
        return actor

    def make_critic(self, features_extractor: BaseFeaturesExtractor | None = None) -> Any:
        """All critics as one network."""
        return EnsembleCritic(**self._update_features_extractor(self.critic_kwargs, features_extractor)).to(self.device)

    def normalise(self, observations: PyTorchObs, rewards: Tensor, gamma: float) -> None:
        """Start the critics at the value of earning these rewards for ever, and size their steps to match.

        Otherwise they spend their first thousands of updates on that constant, which shaping multiplies, while the
        actor follows their noise.
        """
        networks: list[Any] = [self.actor, self.critic, self.critic_target]
        for network in networks:
            network.features_extractor.standardise(preprocess_obs(observations, self.observation_space))
        for critic in networks[1:]:
            critic.centre = rewards.mean() / (1 - gamma)
            critic.spread = rewards.abs().mean().clamp(min=1) / (1 - gamma) / _VALUE_RANGE


def augment(observations: Any) -> Any:
    """Shift each image by up to four pixels and jitter its brightness, contrast and saturation."""
    if isinstance(observations, dict):
        return {key: augment(value) for key, value in observations.items()}
    if observations.dtype != torch.uint8 or observations.ndim != 4:
        return observations
    count, _, height, width = observations.shape
    device = observations.device
    shifts = torch.randint(-_SHIFT, _SHIFT + 1, (2, count, 1), device=device)
    rows = (torch.arange(height, device=device) + shifts[0]).clamp(0, height - 1)
    columns = (torch.arange(width, device=device) + shifts[1]).clamp(0, width - 1)
    images = observations.take_along_dim(rows[:, None, :, None], 2).take_along_dim(columns[:, None, None], 3).float()
    brightness, contrast, saturation = 0.9 + 0.2 * torch.rand(3, count, 1, 1, 1, device=device)
    images = torch.lerp(images.mean(1, keepdim=True), images, saturation)
    return (torch.lerp(images.mean((1, 2, 3), keepdim=True), images, contrast) * brightness).clamp(0, 255)


def _cnn(space: Any) -> nn.Module:
    channels = space.shape[0]
    layers = [nn.Conv2d(32 if index else channels, 32, 3, stride=1 if index else 2) for index in range(4)]
    body = nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())), nn.Flatten())
    size = body(torch.zeros(1, *space.shape)).shape[1]
    return nn.Sequential(body, nn.Linear(size, _IMAGE_FEATURES), nn.LayerNorm(_IMAGE_FEATURES), nn.Tanh())


def _entry(observations: Any, key: str) -> Tensor:
    entry: Tensor = observations[key] if key else observations
    return entry
