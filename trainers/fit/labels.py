"""Turn rollouts and solutions into what a head is fitted to."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import torch
from torch import Tensor

from verifier_rl.configs.verifier import VerifierConfig
from verifier_rl.rewards.backends.fitted.features import Subject, resized
from verifier_rl.rewards.backends.fitted.folder import Manifest
from verifier_rl.rewards.data.fingerprints import fingerprint
from verifier_rl.rewards.data.solutions import Problem
from verifier_rl.rewards.errors import unwrap
from verifier_rl.rewards.progress.outcomes import time_labels
from verifier_rl.rewards.progress.relabel import progress_curves
from verifier_rl.rewards.protocols import ProgressVerifier, ask_each, checked
from verifier_rl.rewards.rollouts import Rollout
from verifier_rl.rewards.scoring.evidence import Image, as_contents

_FAILURE_CEILING = 0.7
_FAILED_END_CEILING = 0.3
_MOST_KEPT_FRAMES = 4096


@dataclass
class Example:
    """One rollout or problem. It is held out whole or not at all."""

    fingerprint: str
    subjects: list[Subject] = field(default_factory=list)
    targets: list[float] = field(default_factory=list)
    ceiling: bool = False
    """Whether the targets are only upper bounds."""
    row: int = 0
    """Its row of the head."""


def rollout_example(rollout: Rollout, image_size: int, teacher: ProgressVerifier | None) -> Example:
    """A success, or a rollout of unknown outcome, runs from 0 to 1 in time. A failure stays below 1, and ends low.

    Frames are scored without their past, so a rewind needs no label of its own: it gets the earlier frames' scores.
    The example holds them at the size that the model reads.
    """
    failed = rollout.success is not None and not rollout.success
    frames = as_contents(rollout.frames, rollout.name or "frames", VerifierConfig.image_size)
    if teacher is not None:
        targets = unwrap(progress_curves([rollout], teacher)[0])
    elif failed:
        targets = np.linspace(1, _FAILED_END_CEILING, len(frames)).clip(max=_FAILURE_CEILING)
    else:
        targets = time_labels(rollout)
    views = max(1, len(rollout.cameras))
    subjects = [Image.of(resized(cast(Image, frame[0]), image_size, views)) for frame in frames]
    return Example(fingerprint(rollout), subjects, targets.tolist(), failed and teacher is None)


def kept_examples(row: int, frames: Tensor, examples: Sequence[Example]) -> dict[str, Tensor]:
    """What a folder keeps of one row's demonstrations, given their compact frames."""
    failed = torch.tensor([example.ceiling for example in examples for _ in example.targets])
    labels = torch.tensor([target for example in examples for target in example.targets]) * ~failed
    kept = torch.randperm(len(frames), generator=torch.Generator().manual_seed(0))[:_MOST_KEPT_FRAMES]
    columns = {"frames": frames, "labels": labels, "failed": failed}
    return {f"examples.{row}.{name}": column[kept] for name, column in columns.items()}


def problem_examples(problems: Sequence[Problem], manifest: Manifest, teacher: object) -> list[Example]:
    """A solution's label is its outcome or the teacher's score. Steps after the first wrong one get no label."""
    examples = []
    for problem in problems:
        example, task = Example(fingerprint(problem)), (problem.task,)
        for solution in problem.solutions:
            if manifest.reads == "steps" and solution.first_error is not None:
                end = len(solution.steps) if solution.first_error < 0 else solution.first_error + 1
                for step in range(end):
                    example.subjects += manifest.subjects(task, [(text,) for text in solution.steps[: step + 1]], False)
                    example.targets.append(float(step != solution.first_error))
            elif manifest.reads == "solutions" and (teacher is not None or solution.correct is not None):
                example.subjects += manifest.subjects(task, [(solution.text,)], True)
                example.targets.append(float(solution.correct or 0))
        if teacher is not None:
            scores = ask_each(teacher, "score", [(problem.task, solution.text) for solution in problem.solutions])
            example.targets = unwrap(checked([unwrap(score) for score in scores], len(scores), unit=True)).tolist()
        examples += [example] if example.subjects else []
    return examples
