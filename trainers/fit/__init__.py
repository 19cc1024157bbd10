"""Adapt a small model into a verifier."""

import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor
from tqdm import tqdm

from verifier_rl.configs.fit import FitConfig
from verifier_rl.configs.verifier import VerifierConfig
from verifier_rl.rewards.backends.base import Usage
from verifier_rl.rewards.backends.fitted.backend import (
    MANIFEST,
    Manifest,
    adapter_weights,
    instruction_key,
    save_fitted,
)
from verifier_rl.rewards.backends.fitted.features import Features
from verifier_rl.rewards.data.solutions import Problem
from verifier_rl.rewards.metrics import auroc, mean_or_none, voc
from verifier_rl.rewards.rollouts import Rollout
from verifier_rl.rewards.scoring.evidence import Floats
from verifier_rl.trainers.fit.head import FeatureMatrix, Head, Labels, Objective, calibrate, solve
from verifier_rl.trainers.fit.labels import Example, problem_units, rollout_units

MAX_FEATURE_BYTES = 8 * 2**30
_PENALTIES = {
    "squared": (0.03, 0.1, 0.3, 1.0),
    "cross-entropy": (0.001, 0.01, 0.03, 0.1, 0.3, 1.0),
    "bradley-terry": (0.1, 0.3, 1.0, 3.0),
}
_UNITS_PER_UPDATE = 4


def fit_verifier(
    data: Sequence[Rollout] | Sequence[Problem],
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    config: FitConfig = FitConfig(),
    *,
    teacher: Any = None,
) -> dict[str, Any]:
    """Write a folder that `Verifier(out)` loads, and return its held-out figures.

    With a `teacher` verifier, its scores are the labels, and the data needs none.
    """
    folder = Path(out)
    if folder.exists() and any(folder.iterdir()) and not (folder / MANIFEST).exists():
        raise ValueError(f"{folder} holds something other than a fitted verifier. Choose a new folder.")
    manifest, units, objective = _label(data, os.fspath(model), config, teacher)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(config.seed)
        features = manifest.open_features(config.device, config.dtype, None, Usage())
    for unit in units:
        if refusal := next(filter(None, map(features.refusal, unit.subjects)), None):
            raise refusal
    by_row = [[unit for unit in units if unit.row == row] for row in range(max(1, len(manifest.instructions)))]
    rng = np.random.default_rng(config.seed)
    folds = [_folds(some, config.folds, rng) for some in by_row]
    if config.method == "lora":
        folds = [some[:1] for some in folds]
        seen = [
            [unit for n, unit in enumerate(some) if n not in held[0]] for some, held in zip(by_row, folds, strict=True)
        ]
        _train_adapter(features, seen, objective, config, rng)

    readouts, held_out = [], []
    for some, held in zip(by_row, folds, strict=True):
        readout, scores = _fit_row(_extract(features, some), some, held, objective)
        readouts.append(readout)
        held_out += [(some[index], curve) for index, curve in scores.items()]
    figures = _figures(held_out, objective) | {
        "labels": "teacher" if teacher is not None else "data",
        "loss": objective,
    }
    manifest = replace(manifest, layers=features.layers, audit=figures, fitted_on=[unit.fingerprint for unit in units])
    tensors = {f"readout.{name}": torch.stack([getattr(x, name) for x in readouts]) for name in ("weight", "bias")}
    save_fitted(folder, manifest, tensors | adapter_weights(features))
    return figures


def _label(
    data: Sequence[Any], model: str, config: FitConfig, teacher: Any
) -> tuple[Manifest, list[Example], Objective]:
    if not data:
        raise ValueError("There is nothing to fit on")
    base = str(Path(model).resolve()) if Path(model).is_dir() else model
    manifest = Manifest(
        base,
        "solutions",
        config.layers,
        config.image_size,
        config.lora_rank * (config.method == "lora"),
        config.combine,
    )
    if isinstance(data[0], Rollout):
        manifest = replace(manifest, reads="frames", instructions=sorted({instruction_key(x.task) for x in data}))
        units = rollout_units(data, manifest, teacher, VerifierConfig.image_size)
        for row, task in enumerate(manifest.instructions):
            if sum(unit.row == row and not unit.ceiling for unit in units) < 2:
                raise ValueError(f"Fitting needs two or more successful rollouts of {task!r}")
        return manifest, units, "squared"
    if teacher is None and any(solution.first_error is not None for problem in data for solution in problem.solutions):
        manifest = replace(manifest, reads="steps")
    units = problem_units(data, manifest, teacher)
    if len(units) < 2 or len({target for unit in units for target in unit.targets}) < 2:
        raise ValueError("Fitting needs two or more problems, with both right and wrong solutions among them")
    paired = (
        manifest.reads == "solutions"
        and teacher is None
        and sum(len(set(x.targets)) > 1 for x in units) >= len(units) / 4
    )
    return manifest, units, config.loss if paired else "cross-entropy"


def _folds(units: list[Example], count: int, rng: np.random.Generator) -> list[set[int]]:
    """Successes and failures are each dealt evenly."""
    order = sorted(rng.permutation(len(units)).tolist(), key=lambda index: units[index].ceiling)
    return [set(order[fold::count]) for fold in range(min(count, len(units)))]


def _extract(features: Features, units: Sequence[Example]) -> Tensor:
    subjects = [subject for unit in units for subject in unit.subjects]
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


def _fit_row(
    table: Tensor, units: list[Example], folds: list[set[int]], objective: Objective
) -> tuple[Head, dict[int, Floats]]:
    """The calibrated read-out, and the calibrated scores that each unit got while it was held out."""
    design = FeatureMatrix(table, per_feature=objective != "squared")
    spans = list(pairwise(np.cumsum([0, *(len(unit.subjects) for unit in units)])))

    def part(indices: Sequence[int]) -> tuple[Tensor, Labels]:
        return torch.cat([design.rows[slice(*spans[n])] for n in indices]), Labels(
            [units[n] for n in indices], objective
        )

    rests = [[n for n in range(len(units)) if n not in fold] for fold in folds]
    held = [index for fold in folds for index in sorted(fold)]
    labels = Labels([units[index] for index in held], objective)
    trials = {
        penalty: torch.cat(
            [solve(*part(rest), penalty)(part(sorted(fold))[0]) for rest, fold in zip(rests, folds, strict=True)]
        )
        for penalty in _PENALTIES[objective]
    }
    penalty = min(trials, key=lambda penalty: float(labels.loss(trials[penalty])))
    outputs, exact = trials[penalty].double().numpy(), ~labels.ceiling.numpy()
    slope, intercept = calibrate(outputs[exact], labels.targets.double().numpy()[exact])
    # With one fold, an adapter has been trained on the rest, and the calibration holds only for the read-out of those.
    final = design.on_features(solve(*part(range(len(units)) if len(folds) > 1 else rests[0]), penalty))
    scores = np.split(expit(slope * outputs + intercept), np.cumsum([len(units[n].subjects) for n in held])[:-1])
    return Head(slope * final.weight, slope * final.bias + intercept), dict(zip(held, scores, strict=True))


def _train_adapter(
    features: Features, by_row: list[list[Example]], objective: Objective, config: FitConfig, rng: np.random.Generator
) -> None:
    """Train the adapter under fixed read-outs that were fitted to the frozen model."""
    readouts = []
    for units in by_row:
        design = FeatureMatrix(_extract(features, units), per_feature=objective != "squared")
        readouts.append(design.on_features(solve(design.rows, Labels(units, objective), _PENALTIES[objective][-1])))
    optimiser = torch.optim.AdamW(adapter_weights(features).values(), config.lora_learning_rate)
    units = [unit for some in by_row for unit in some if objective != "bradley-terry" or len(set(unit.targets)) > 1]
    order = np.concatenate([rng.permutation(len(units)) for _ in range(config.lora_epochs)])
    for step, unit in enumerate(tqdm([units[index] for index in order], desc="LoRA", leave=False), 1):
        indices, rows = zip(*features.batches(unit.subjects), strict=True)
        table = torch.cat(rows)[np.argsort(np.concatenate(indices))].cpu()
        Labels([unit], objective).loss(readouts[unit.row](table)).backward()
        if step % _UNITS_PER_UPDATE == 0 or step == len(order):
            optimiser.step()
            optimiser.zero_grad()


def _figures(held_out: list[tuple[Example, Floats]], objective: Objective) -> dict[str, Any]:
    exact = [(np.array(unit.targets), scores) for unit, scores in held_out if not unit.ceiling]
    targets, scores = (np.concatenate(column) for column in zip(*exact, strict=True))
    figures: dict[str, Any] = {"held_out": len(held_out), "squared_error": float(np.mean((scores - targets) ** 2))}
    if objective == "squared":
        ends = [(curve[-1], not unit.ceiling and unit.targets[-1] > 0.5) for unit, curve in held_out]
        return figures | {
            "voc": mean_or_none([voc(curve) for wanted, curve in exact if wanted[-1] > 0.5]),
            "auroc": auroc(*zip(*ends, strict=True)),
        }
    pairs = [auroc(curve, wanted > 0.5) for wanted, curve in exact]
    return figures | {
        "auroc": auroc(scores, targets > 0.5),
        "pair_accuracy": mean_or_none([value for value in pairs if value is not None]),
    }
