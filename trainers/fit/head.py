"""Fit and calibrate a linear read-out of features."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from verifier_rl.rewards.scoring.evidence import Floats
from verifier_rl.trainers.fit.labels import Example

Objective = Literal["squared", "cross-entropy", "bradley-terry"]


class Labels:
    """Some units' labels, in the order of their subjects."""

    def __init__(self, units: Sequence[Example], objective: Objective) -> None:
        self.objective = objective
        self.targets = torch.tensor([target for unit in units for target in unit.targets])
        self.ceiling = torch.tensor([unit.ceiling for unit in units for _ in unit.targets])
        pairs, start = [np.zeros((0, 2), int)], 0
        for unit in units if objective == "bradley-terry" else ():
            pairs.append(start + np.argwhere(np.subtract.outer(unit.targets, unit.targets) > 0))
            start += len(unit.targets)
        self.better, self.worse = torch.from_numpy(np.concatenate(pairs).T)

    def loss(self, outputs: Tensor) -> Tensor:
        if self.objective == "squared":
            error = outputs - self.targets
            return torch.where(self.ceiling, error.relu(), error).square().mean()
        if self.objective == "cross-entropy":
            return binary_cross_entropy_with_logits(outputs, self.targets)
        return softplus(outputs[self.worse] - outputs[self.better]).sum() / max(1, len(self.better))


@dataclass(frozen=True)
class Head:
    weight: Tensor
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return features @ self.weight + self.bias


class FeatureMatrix:
    """Standardised features, rotated into their own span so that each of many fits is small."""

    def __init__(self, features: Tensor, per_feature: bool) -> None:
        self._mean = features.mean(0)
        spread = features.std(0) if per_feature else features.var(0).mean().sqrt()
        self._scale = (spread + 1e-6) * features.shape[1] ** 0.5
        self._standard = self.rows = (features - self._mean).div_(self._scale)
        self._basis: Tensor | None = None
        if len(features) < min(features.shape[1], 2000):
            values, vectors = torch.linalg.eigh((self._standard @ self._standard.T).double())
            vectors, roots = vectors[:, values > 1e-4].float(), values[values > 1e-4].sqrt().float()
            self.rows, self._basis = vectors * roots, vectors / roots

    def on_features(self, readout: Head) -> Head:
        """The read-out of `rows`, as one of the original features."""
        weight = readout.weight if self._basis is None else self._standard.T @ (self._basis @ readout.weight)
        return Head(weight / self._scale, readout.bias - (self._mean / self._scale) @ weight)


def solve(rows: Tensor, labels: Labels, penalty: float) -> Head:
    """Minimise the summed loss plus penalty × the squared weights."""
    weight, bias = torch.zeros(rows.shape[1], requires_grad=True), torch.zeros((), requires_grad=True)
    optimiser = torch.optim.LBFGS(
        [weight, bias], max_iter=100, history_size=10, tolerance_change=1e-7, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimiser.zero_grad()
        value = labels.loss(rows @ weight + bias) + penalty / len(rows) * weight.square().sum()
        value.backward()
        return value

    optimiser.step(loss)
    return Head(weight.detach(), bias.detach())


def calibrate(outputs: Floats, targets: Floats) -> tuple[float, float]:
    """Platt scaling: the slope, kept positive, and the intercept that make sigmoid(output) match the targets."""
    softened = (targets * len(targets) + 0.5) / (len(targets) + 1)  # Keeps the slope finite on separable data.

    def loss(point: Floats) -> tuple[float, Floats]:
        logits = point[0] * outputs + point[1]
        residual = expit(logits) - softened
        return float(np.mean(np.logaddexp(0, logits) - softened * logits)), np.array(
            [residual @ outputs, residual.sum()]
        ) / len(outputs)

    slope, intercept = minimize(loss, [1.0, 0.0], jac=True, bounds=[(1e-3, None), (None, None)]).x
    return float(slope), float(intercept)
