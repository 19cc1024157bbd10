"""Fit and calibrate a linear head of features."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, softplus
from tqdm import tqdm

from verifier_rl.rewards.backends.fitted.features import Features
from verifier_rl.rewards.scoring.evidence import Floats
from verifier_rl.trainers.fit.labels import Example

Objective = Literal["squared", "cross-entropy", "bradley-terry"]

PENALTIES = {
    "squared": (0.03, 0.1, 0.3, 1.0),
    "cross-entropy": (0.001, 0.01, 0.03, 0.1, 0.3, 1.0),
    "bradley-terry": (0.1, 0.3, 1.0, 3.0),
}
MAX_FEATURE_BYTES = 8 * 2**30


class Labels:
    """Some examples' labels, in the order of their subjects."""

    def __init__(self, examples: Sequence[Example], objective: Objective) -> None:
        self.objective = objective
        self.targets = torch.tensor([target for example in examples for target in example.targets])
        self.ceiling = torch.tensor([example.ceiling for example in examples for _ in example.targets])
        pairs, start = [np.zeros((0, 2), int)], 0
        for example in examples if objective == "bradley-terry" else ():
            pairs.append(start + np.argwhere(np.subtract.outer(example.targets, example.targets) > 0))
            start += len(example.targets)
        self.better, self.worse = torch.from_numpy(np.concatenate(pairs).T)

    def loss(self, outputs: Tensor) -> Tensor:
        """The mean loss of a head's outputs. A ceiling costs only what exceeds it."""
        if self.objective == "squared":
            error = outputs - self.targets
            return torch.where(self.ceiling, error.relu(), error).square().mean()
        if self.objective == "cross-entropy":
            return binary_cross_entropy_with_logits(outputs, self.targets)
        return softplus(outputs[self.worse] - outputs[self.better]).sum() / max(1, len(self.better))


@dataclass(frozen=True)
class Head:
    """A linear function of features."""

    weight: Tensor
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        """One output for each row of features."""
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

    def on_features(self, head: Head) -> Head:
        """The head of `rows`, as one of the original features."""
        weight = head.weight if self._basis is None else self._standard.T @ (self._basis @ head.weight)
        return Head(weight / self._scale, head.bias - (self._mean / self._scale) @ weight)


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
        gradient = np.array([residual @ outputs, residual.sum()]) / len(outputs)
        return float(np.mean(np.logaddexp(0, logits) - softened * logits)), gradient

    slope, intercept = minimize(loss, [1.0, 0.0], jac=True, bounds=[(1e-3, None), (None, None)]).x
    return float(slope), float(intercept)


def extract(features: Features, examples: Sequence[Example]) -> Tensor:
    """A row of features for each subject of the examples."""
    subjects = [subject for example in examples for subject in example.subjects]
    table = None
    with torch.no_grad(), tqdm(total=len(subjects), desc="Features", leave=False) as bar:
        for indices, rows in features.batches(subjects):
            if table is None:
                if 4 * len(subjects) * rows.shape[1] > MAX_FEATURE_BYTES:
                    raise ValueError(
                        f"The features of {len(subjects)} examples need over 8 GiB. Use fewer, or smaller images."
                    )
                table = torch.empty(len(subjects), rows.shape[1])
            table[indices] = rows.cpu()
            bar.update(len(indices))
    assert table is not None
    return table


def fit_head(
    table: Tensor, examples: list[Example], folds: list[set[int]], objective: Objective
) -> tuple[Head, dict[int, Floats]]:
    """The calibrated head, and the calibrated scores that each example got while it was held out."""
    matrix = FeatureMatrix(table, per_feature=objective != "squared")
    spans = list(pairwise(np.cumsum([0, *(len(example.subjects) for example in examples)])))

    def rows_of(indices: Sequence[int]) -> Tensor:
        return torch.cat([matrix.rows[slice(*spans[index])] for index in indices])

    def labels_of(indices: Sequence[int]) -> Labels:
        return Labels([examples[index] for index in indices], objective)

    def head_without(fold: set[int], penalty: float) -> Head:
        rest = [index for index in range(len(examples)) if index not in fold]
        return solve(rows_of(rest), labels_of(rest), penalty)

    held = [index for fold in folds for index in sorted(fold)]
    labels = labels_of(held)
    trials = {
        penalty: torch.cat([head_without(fold, penalty)(rows_of(sorted(fold))) for fold in folds])
        for penalty in PENALTIES[objective]
    }
    penalty = min(trials, key=lambda penalty: float(labels.loss(trials[penalty])))
    outputs, exact = trials[penalty].double().numpy(), ~labels.ceiling.numpy()
    slope, intercept = calibrate(outputs[exact], labels.targets.double().numpy()[exact])
    # With one fold, an adapter has been trained on the rest, and the calibration holds only for the head of those.
    final = matrix.on_features(head_without(set() if len(folds) > 1 else folds[0], penalty))
    ends = np.cumsum([len(examples[index].subjects) for index in held])
    scores = np.split(expit(slope * outputs + intercept), ends[:-1])
    return Head(slope * final.weight, slope * final.bias + intercept), dict(zip(held, scores, strict=True))
