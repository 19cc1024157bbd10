"""Solve a fitted verifier's head again, with a run's own successes and failures beside the demonstrations.

A success is labelled from 0 to 1 in time, and every frame of a failure 0. The head then gives progress times "looks
more like a success than like this run's failures", so a state that the policy exploits loses its value.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from verifier_rl.rewards.backends.fitted.backend import FittedBackend
from verifier_rl.rewards.backends.fitted.compact import Basis
from verifier_rl.rewards.backends.fitted.features import FrameFeatures, PixelFeatures
from verifier_rl.rewards.backends.fitted.folder import Fitted
from verifier_rl.rewards.errors import VerifierError, unwrap
from verifier_rl.rewards.progress.outcomes import time_labels
from verifier_rl.rewards.rollouts import Rollout
from verifier_rl.rewards.scoring.evidence import Floats, as_contents

_PENALTY = 3e-4


class BalancedRidge:
    """Ridge regression on compact frames, in which successes and failures weigh the same in total.

    It holds sums and no frames, so its size is fixed. The last weight, that of the fitted head's score, is `anchor`.
    """

    def __init__(self, size: int, anchor: float) -> None:
        self._anchor = anchor
        self._grams, self._moments = torch.zeros(2, size - 1, size - 1), torch.zeros(2, size - 1)
        self._counts = torch.zeros(2)

    def add(self, frames: Tensor, labels: Tensor, *, failed: bool) -> None:
        """Count these frames, all of one outcome."""
        features, remaining = frames[:, :-1].float(), labels.float() - self._anchor * frames[:, -1].float()
        self._grams[int(failed)].addmm_(features.T, features)
        self._moments[int(failed)].addmv_(features.T, remaining)
        self._counts[int(failed)] += len(frames)

    def solve(self) -> Tensor:
        """The weights."""
        shares = 1 / self._counts.clamp(min=1)
        gram, moment = torch.tensordot(shares, self._grams, 1), shares @ self._moments
        # On frames far from the demonstrations, rounding in the sums would otherwise outweigh the penalty.
        gram.diagonal().add_(max(_PENALTY, 1e-5 * float(gram.trace())))
        weights = torch.cholesky_solve(moment[:, None], torch.linalg.cholesky(gram))[:, 0]
        return torch.cat([weights, torch.tensor([self._anchor])])


@dataclass(frozen=True, eq=False)
class CompactRollout:
    """What refitting keeps of a rollout's frames."""

    row: int
    frames: Tensor
    labels: Tensor | None
    """None where the env did not say how the episode ended."""

    @classmethod
    def joined(cls, parts: Sequence[Self], labels: Floats) -> Self:
        """One rollout of the parts' frames."""
        return cls(parts[0].row, torch.cat([part.frames for part in parts]), torch.from_numpy(labels))

    def split(self) -> list[CompactRollout]:
        """Each frame on its own, with no label."""
        return [CompactRollout(self.row, frame, None) for frame in self.frames.split(1)]


class Refit:
    """One fitted verifier's heads as a run has corrected them. It holds no model, and changes no folder.

    A folder of release 0.1.0 kept no demonstrations. There the fitted head's score stays, and the refit corrects it.
    """

    def __init__(self, fitted: Fitted) -> None:
        self._fitted = fitted
        self._basis = Basis.stored_in(fitted.tensors)
        self._ridges: dict[int, BalancedRidge] = {}
        self._unsolved: set[int] = set()
        self._weights = {name: tensor for name, tensor in fitted.tensors.items() if name.startswith("refit.")}

    def read(self, rollout: Rollout, backend: FittedBackend, image_size: int) -> CompactRollout:
        """Run the model on the rollout's frames. This may be called from another thread than the rest."""
        row = unwrap(backend.manifest.row(rollout.task))
        contents = as_contents(rollout.frames, rollout.name or "frames", image_size)
        features, scores = backend.describe([backend.manifest.subjects((), [frame], False)[0] for frame in contents])
        assert isinstance(backend.features, FrameFeatures | PixelFeatures)
        self._basis = self._basis or Basis.of(features, backend.features.width)
        frames = self._basis.compact(features, scores[:, row])
        if not frames.isfinite().all():
            raise VerifierError(f"{backend.manifest.base_model} gave features that are not finite")
        if rollout.success is None:
            return CompactRollout(row, frames, None)
        return CompactRollout(
            row, frames, torch.tensor(time_labels(rollout) if rollout.success else [0.0] * len(frames))
        )

    def curve(self, rollout: CompactRollout) -> Floats:
        """Each frame's score under the current head, not clipped."""
        weights = self._weights.get(f"refit.{rollout.row}")
        scores = rollout.frames[:, -1] if weights is None else rollout.frames.float() @ weights
        return scores.double().numpy()

    def add(self, rollout: CompactRollout) -> None:
        """Count the rollout in the next `solve`, if its outcome is known."""
        if rollout.labels is not None:
            if rollout.row not in self._ridges:
                self._ridges[rollout.row] = self._ridge_of_demonstrations(rollout.row, rollout.frames.shape[1])
            self._ridges[rollout.row].add(rollout.frames, rollout.labels, failed=not rollout.labels.any())
            self._unsolved.add(rollout.row)

    def solve(self) -> None:
        """Bring each head up to date with the rollouts that were added."""
        for row in self._unsolved:
            self._weights[f"refit.{row}"] = self._ridges[row].solve()
        self._unsolved = set()

    def save(self, folder: Path) -> None:
        """Write the verifier with its current heads."""
        tensors = self._fitted.tensors | self._weights | (self._basis.tensors() if self._basis else {})
        Fitted(replace(self._fitted.manifest, audit={}), tensors).save(folder)

    def _ridge_of_demonstrations(self, row: int, size: int) -> BalancedRidge:
        tensors = self._fitted.tensors
        if f"examples.{row}.frames" not in tensors:
            return BalancedRidge(size, anchor=1)
        frames, labels, failed = (tensors[f"examples.{row}.{name}"] for name in ("frames", "labels", "failed"))
        ridge = BalancedRidge(size, anchor=0)
        ridge.add(frames[~failed], labels[~failed], failed=False)
        ridge.add(frames[failed], labels[failed], failed=True)
        return ridge
