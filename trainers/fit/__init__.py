"""Adapt a small model into a verifier."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import cast

import numpy as np
import torch

from verifier_rl.configs.fit import FIT_FRAMES, FitConfig
from verifier_rl.configs.shaping import ShapingConfig
from verifier_rl.rewards.backends.base import Usage
from verifier_rl.rewards.backends.fitted.compact import Basis
from verifier_rl.rewards.backends.fitted.features import FrameFeatures, PixelFeatures
from verifier_rl.rewards.backends.fitted.folder import (
    MANIFEST,
    Fitted,
    Manifest,
    adapter_weights,
    base_sample,
    instruction_key,
)
from verifier_rl.rewards.data.file_names import short_name
from verifier_rl.rewards.data.read import read_data
from verifier_rl.rewards.data.solutions import Problem
from verifier_rl.rewards.errors import unwrap
from verifier_rl.rewards.metrics import auroc, mean_or_none, voc
from verifier_rl.rewards.progress.outcomes import refuse_unknown_outcomes
from verifier_rl.rewards.protocols import ProgressVerifier
from verifier_rl.rewards.rollouts import Rollout
from verifier_rl.rewards.scoring.evidence import Floats
from verifier_rl.trainers.fit.adapter import train_adapter
from verifier_rl.trainers.fit.head import Objective, extract, fit_head
from verifier_rl.trainers.fit.labels import Example, kept_examples, problem_examples, rollout_example

type Figures = dict[str, float | str | None]


def fit_verifier(
    data: str | os.PathLike[str] | Iterable[Rollout] | Iterable[Problem],
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    config: FitConfig = FitConfig(),
    *,
    teacher: ProgressVerifier | None = None,
    task: str | None = None,
    cameras: Sequence[str] = (),
) -> Figures:
    """Fit a linear head on a model's inner states, and write a folder that `Verifier(out)` loads.

    Args:
        data: Rollouts, of which two or more per instruction are successes; or problems with labelled solutions; or a
            file, folder or Hub id that holds either.
        model: The base model's Hub id or folder. For rollouts, "pixels" uses no model.
        out: A new folder, or that of an earlier fit.
        config: How the model is adapted.
        teacher: A verifier whose scores are the labels, so that the data needs none.
        task: For files: the instruction, in place of any that they hold.
        cameras: For files: which cameras' views to read.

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
    if isinstance(data, str | os.PathLike):
        frames = FIT_FRAMES if teacher is None else ShapingConfig.frames
        data = read_data(data, frames, labelled=teacher is None, task=task, cameras=cameras)
    elif task is not None or cameras:
        raise ValueError("task and cameras apply only to files. A Rollout has its own.")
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
    tensors["base.sample"] = base_sample(features)
    tensors["readout.weight"] = torch.stack([head.weight for head in heads])
    tensors["readout.bias"] = torch.stack([head.bias for head in heads])
    figures = _figures(held_out, objective) | {"labels": "data" if teacher is None else "teacher", "loss": objective}
    fingerprints = [example.fingerprint for example in examples]
    Fitted(replace(manifest, layers=features.layers, audit=figures, fitted_on=fingerprints), tensors).save(folder)
    return figures


def _label(
    data: Iterable[Rollout] | Iterable[Problem], model: str, config: FitConfig, teacher: ProgressVerifier | None
) -> tuple[Manifest, list[Example], Objective]:
    rest = iter(data)
    if (first := next(rest, None)) is None:
        raise ValueError("There is nothing to fit on")
    items = chain([first], rest)
    base = str(Path(model).resolve()) if Path(model).is_dir() else model
    rank = config.lora_rank if config.method == "lora" else 0
    manifest = Manifest(base, "solutions", config.layers, config.image_size, rank, config.combine)
    if isinstance(first, Rollout):
        aspect = np.shape(first.frames[0])[1] / np.shape(first.frames[0])[0]
        manifest = replace(manifest, reads="frames", cameras=list(first.cameras), aspect=aspect)
        return _label_rollouts(cast(Iterable[Rollout], items), manifest, config.wordings, teacher)
    problems = list(cast(Iterable[Problem], items))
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
    rollouts: Iterable[Rollout], manifest: Manifest, wordings: Sequence[str], teacher: ProgressVerifier | None
) -> tuple[Manifest, list[Example], Objective]:
    """Only one rollout's frames are held at their full size."""
    examples, seen = [], []
    for rollout in rollouts:
        if list(map(short_name, rollout.cameras)) != list(map(short_name, manifest.cameras)):
            raise ValueError(f"{rollout.name} has the cameras {rollout.cameras}, and others {tuple(manifest.cameras)}")
        examples.append(rollout_example(rollout, manifest.image_size, teacher))
        seen.append(replace(rollout, frames=np.zeros(0, np.uint8)))
    if teacher is None:
        refuse_unknown_outcomes(seen)
    tasks = [instruction_key(rollout.task) for rollout in seen]
    env_steps = sum(int(rollout.steps[-1]) for rollout in seen if len(rollout.steps))
    same = _same_task(set(tasks), wordings)
    instructions = sorted({same.get(task, task) for task in tasks})
    manifest = replace(manifest, instructions=instructions, wordings=same, env_steps=env_steps)
    for example, task in zip(examples, tasks, strict=True):
        example.row = unwrap(manifest.row(task))
    for row, task in enumerate(instructions):
        if sum(example.row == row and not example.ceiling for example in examples) < 2:
            raise ValueError(f"Fitting needs two or more successful rollouts of {task!r}")
    return manifest, examples, "squared"


def _same_task(tasks: set[str], wordings: Sequence[str]) -> dict[str, str]:
    """Each wording, with the instruction of the data that it stands for."""
    keys = [instruction_key(wording) for wording in wordings]
    named = [key for key in keys if key in tasks] or sorted(tasks)
    if keys and len(named) > 1 and not tasks.intersection(keys):
        raise ValueError(
            f"Add to the wordings the instruction that they stand for: one of {', '.join(map(repr, named))}"
        )
    return {key: named[0] for key in keys if key != named[0]}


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
