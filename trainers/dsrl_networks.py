"""DSRL's actor and critics, for Stable-Baselines3."""

from itertools import pairwise
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.sac.policies import SACPolicy
from torch import Tensor, nn

_IMAGE_FEATURES = 50
_SHIFT = 4


class Encoder(BaseFeaturesExtractor):
    """A small CNN for each image, joined with the other entries times `scale`."""

    def __init__(self, observation_space: spaces.Space[Any], scale: float = 1.0) -> None:
        entries = observation_space.spaces if isinstance(observation_space, spaces.Dict) else {"": observation_space}
        images = {key: _cnn(space) for key, space in entries.items() if is_image_space(space)}
        size = sum(_IMAGE_FEATURES if key in images else spaces.flatdim(space) for key, space in entries.items())
        super().__init__(observation_space, size)
        self.names, self.scale = list(entries), scale
        self.images = nn.ModuleDict({f"of_{key}": cnn for key, cnn in images.items()})

    def forward(self, observations: Any) -> Tensor:
        entries = observations if isinstance(observations, dict) else {"": observations}
        parts = [
            self.images[f"of_{key}"](entries[key])
            if f"of_{key}" in self.images
            else entries[key].flatten(1) * self.scale
            for key in self.names
        ]
        return torch.cat(parts, dim=1)


class EnsembleCritic(BaseModel):
    """Layer-normalised MLPs that run as one batched matrix product per layer."""

    def __init__(self, features_dim: int, net_arch: list[int], n_critics: int, **settings: Any) -> None:
        used = ("observation_space", "action_space", "features_extractor", "normalize_images")
        super().__init__(**{name: settings[name] for name in used})
        sizes = list(pairwise([features_dim + spaces.flatdim(self.action_space), *net_arch, 1]))
        self.weights = nn.ParameterList(torch.empty(n_critics, a, b).uniform_(-1, 1) / a**0.5 for a, b in sizes)
        self.biases = nn.ParameterList(torch.zeros(n_critics, 1, b) for _, b in sizes)

    def forward(self, obs: Any, actions: Tensor) -> Tensor:
        """[critics, batch, 1]."""
        assert self.features_extractor is not None
        hidden = torch.cat([self.extract_features(obs, self.features_extractor), actions], dim=1)
        hidden = hidden.expand(len(self.biases[0]), -1, -1)
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            if layer:
                hidden = nn.functional.layer_norm(hidden, hidden.shape[-1:]).relu()
            hidden = torch.baddbmm(bias, hidden, weight)
        return hidden


class DsrlPolicy(SACPolicy):
    def make_critic(self, features_extractor: BaseFeaturesExtractor | None = None) -> Any:
        return EnsembleCritic(**self._update_features_extractor(self.critic_kwargs, features_extractor)).to(self.device)


def augment(observations: Any) -> Any:
    """Shift each image by up to four pixels and jitter its brightness, contrast and saturation."""
    if isinstance(observations, dict):
        return {key: augment(value) for key, value in observations.items()}
    if observations.dtype != torch.uint8 or observations.ndim != 4:
        return observations
    count, _, height, width = observations.shape
    device = observations.device
    rows, columns = (
        (torch.arange(side, device=device) + torch.randint(-_SHIFT, _SHIFT + 1, (count, 1), device=device)).clamp(
            0, side - 1
        )
        for side in (height, width)
    )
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
