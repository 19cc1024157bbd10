"""Adapt a small model into a verifier."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import torch

from verifier_rl.configs.fit import FitConfig
from verifier_rl.configs.verifier import VerifierConfig
from verifier_rl.rewards.backends.base import Usage
from verifier_rl.rewards.backends.fitted.compact import Basis
from verifier_rl.rewards.backends.fitted.features import FrameFeatures, PixelFeatures
from verifier_rl.rewards.backends.fitted.folder import MANIFEST, Fitted, Manifest, adapter_weights, instruction_key
from verifier_rl.rewards.data.solutions import Problem
from verifier_rl.rewards.metrics import auroc, mean_or_none, voc
from verifier_rl.rewards.protocols import ProgressVerifier
from verifier_rl.rewards.rollouts import Rollout
from verifier_rl.rewards.scoring.evidence import Floats
from verifier_rl.trainers.fit.adapter import train_adapter
from verifier_rl.trainers.fit.head import Objective, extract, fit_head
from verifier_rl.trainers.fit.labels import Example, problem_examples, rollout_examples
from verifier_rl.trainers.fit.refit import kept_examples

type Figures = dict[str, float | str | None]


def fit_verifier(
    data: Sequence[Rollout] | Sequence[Problem],
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    config: FitConfig = FitConfig(),
    *,
    teacher: ProgressVerifier | None = None,
) -> Figures:
    """Fit a linear head on a model's inner states, and write a folder that `Verifier(out)` loads.

    Args:
        data: Rollouts, of which two or more per instruction are successes; or problems with labelled solutions.
        model: The base model's Hub id or folder. For rollouts, "pixels" uses no model.
        out: A new folder, or that of an earlier fit.
        config: How the model is adapted.
        teacher: A verifier whose scores are the labels, so that the data needs none.

    Returns:
        Figures from the held-out folds, such as `voc` and `auroc`.

    Example:
        ```python
        fit_verifier(rollouts, "HuggingFaceTB/SmolVLM2-256M-Video-Instruct", "my-verifier")
        print(Verifier("my-verifier").progress(rollouts[0].task, rollouts[0].frames))
        ```
    """
    folder = Path(out)
    if folder.exists() and any(folder.iterdir()) and not (folder / MANIFEST).exists():
        raise ValueError(f"{folder} holds something other than a fitted verifier. Choose a new folder.")
    manifest, examples, objective = _label(data, os.fspath(model), config, teacher)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(config.seed)
        features = manifest.open_features(config.device, config.dtype, None, Usage())
    for example in examples:
        if refusal := next(filter(None, map(features.refusal, example.subjects)), None):
            raise refusal
    rows = range(max(1, len(manifest.instructions)))
    by_row = [[example for example in examples if example.row == row] for row in rows]
    rng = np.random.default_rng(config.seed)
    folds = [_folds(by_row[row], config.folds, rng) for row in rows]
    if config.method == "lora":
        folds = [folds[row][:1] for row in rows]
        seen = [[example for n, example in enumerate(by_row[row]) if n not in folds[row][0]] for row in rows]
        train_adapter(features, seen, objective, config, rng)

    heads, held_out, tensors, basis = [], [], adapter_weights(features), None
    for row in rows:
        table = extract(features, by_row[row])
        head, scores = fit_head(table, by_row[row], folds[row], objective)
        heads.append(head)
        held_out += [(by_row[row][index], curve) for index, curve in scores.items()]
        if isinstance(features, FrameFeatures | PixelFeatures):
            basis = basis or Basis.of(table, features.width)
            tensors |= basis.tensors() | kept_examples(row, basis.compact(table, head(table).sigmoid()), by_row[row])
    tensors["readout.weight"] = torch.stack([head.weight for head in heads])
    tensors["readout.bias"] = torch.stack([head.bias for head in heads])
    figures = _figures(held_out, objective) | {"labels": "data" if teacher is None else "teacher", "loss": objective}
    fingerprints = [example.fingerprint for example in examples]
    Fitted(replace(manifest, layers=features.layers, audit=figures, fitted_on=fingerprints), tensors).save(folder)
    return figures


def _label(
    data: Sequence[Rollout] | Sequence[Problem], model: str, config: FitConfig, teacher: ProgressVerifier | None
) -> tuple[Manifest, list[Example], Objective]:
    if not data:
        raise ValueError("There is nothing to fit on")
    base = str(Path(model).resolve()) if Path(model).is_dir() else model
    rank = config.lora_rank if config.method == "lora" else 0
    manifest = Manifest(base, "solutions", config.layers, config.image_size, rank, config.combine)
    if isinstance(data[0], Rollout):
        return _label_rollouts(cast(Sequence[Rollout], data), manifest, teacher)
    problems = cast(Sequence[Problem], data)
    solutions = [solution for problem in problems for solution in problem.solutions]
    if teacher is None and any(solution.first_error is not None for solution in solutions):
        manifest = replace(manifest, reads="steps")
    examples = problem_examples(problems, manifest, teacher)
    if len(examples) < 2 or len({target for example in examples for target in example.targets}) < 2:
        raise ValueError("Fitting needs two or more problems, with both right and wrong solutions among them")
    mixed = sum(len(set(example.targets)) > 1 for example in examples)
    paired = manifest.reads == "solutions" and teacher is None and mixed >= len(examples) / 4
    return manifest, examples, config.loss if paired else "cross-entropy"


def _label_rollouts(
    rollouts: Sequence[Rollout], manifest: Manifest, teacher: ProgressVerifier | None
) -> tuple[Manifest, list[Example], Objective]:
    instructions = sorted({instruction_key(rollout.task) for rollout in rollouts})
    manifest = replace(manifest, reads="frames", instructions=instructions)
    examples = rollout_examples(rollouts, manifest, teacher, VerifierConfig.image_size)
    for row, task in enumerate(instructions):
        if sum(example.row == row and not example.ceiling for example in examples) < 2:
            raise ValueError(f"Fitting needs two or more successful rollouts of {task!r}")
    return manifest, examples, "squared"


def _folds(examples: list[Example], count: int, rng: np.random.Generator) -> list[set[int]]:
    """Successes and failures are each dealt evenly."""
    order = sorted(rng.permutation(len(examples)).tolist(), key=lambda index: examples[index].ceiling)
    return [set(order[fold::count]) for fold in range(min(count, len(examples)))]


def _figures(held_out: list[tuple[Example, Floats]], objective: Objective) -> Figures:
    exact = [(np.array(example.targets), scores) for example, scores in held_out if not example.ceiling]
    targets, scores = (np.concatenate(column) for column in zip(*exact, strict=True))
    figures: Figures = {"held_out": len(held_out), "squared_error": float(np.mean((scores - targets) ** 2))}
    if objective == "squared":
        succeeded = [not example.ceiling and example.targets[-1] > 0.5 for example, _ in held_out]
        return figures | {
            "voc": mean_or_none([voc(curve) for wanted, curve in exact if wanted[-1] > 0.5]),
            "auroc": auroc([curve[-1] for _, curve in held_out], succeeded),
        }
    pairs = [auroc(curve, wanted > 0.5) for wanted, curve in exact]
    return figures | {
        "auroc": auroc(scores, targets > 0.5),
        "pair_accuracy": mean_or_none([value for value in pairs if value is not None]),
    }
