"""A frame in about 2,000 numbers: few enough to keep for every stored episode, and to solve a head on in a moment.

A compact frame is each patch's leading principal components, their length, a 1, and last the score of the fitted head.
A refitted head is one weight for each. The length lets it mark down at once whatever is far from the demonstrations.
A folder keeps the `Basis` as `basis.*`, the compact frames of each row's demonstrations as `examples.ROW.*`, and a
refitted head as `refit.ROW`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

_SIZE = 2048
_MOST_PATCHES_FOR_PCA = 32_768


@dataclass(frozen=True, eq=False)
class Basis:
    """Reduces the patches of a frame, so that a typical frame has length 1."""

    directions: Tensor
    """[a patch's features, components]."""
    centre: Tensor
    """The mean frame, reduced."""

    @classmethod
    def of(cls, features: Tensor, width: int) -> Self:
        """From some frames' features, in which each patch has `width` numbers."""
        patches = features.unflatten(1, (-1, width))
        patches = patches[:: 1 + patches.shape[0] * patches.shape[1] // _MOST_PATCHES_FOR_PCA]
        mean = patches.mean(0)
        changes = (patches - mean).flatten(0, 1)
        components = max(1, _SIZE // len(mean))
        directions = torch.linalg.eigh(changes.T @ changes).eigenvectors[:, -components:]
        length = (changes @ directions).reshape(len(patches), -1).norm(dim=1).mean()
        # Frames that hardly differ say nothing of the scale, so the patches' own size sets a floor.
        directions = directions / length.clamp(min=1e-3 * float(mean.norm()) + 1e-6)
        return cls(directions, (mean @ directions).flatten())

    @classmethod
    def stored_in(cls, tensors: Mapping[str, Tensor]) -> Self | None:
        """The folder's basis. One from release 0.1.0 has none."""
        return cls(tensors["basis.directions"], tensors["basis.centre"]) if "basis.centre" in tensors else None

    def tensors(self) -> dict[str, Tensor]:
        """As a folder keeps it."""
        return {"basis.directions": self.directions, "basis.centre": self.centre}

    def compact(self, features: Tensor, scores: Tensor) -> Tensor:
        """The compact frames, in half precision, given their features and the fitted head's score of each."""
        reduced = (features.unflatten(1, (-1, len(self.directions))) @ self.directions).flatten(1) - self.centre
        return torch.column_stack([reduced, reduced.norm(dim=1) - 1, torch.ones(len(reduced)), scores]).half()
