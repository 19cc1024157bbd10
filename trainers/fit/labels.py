"""Turn rollouts and solutions into what a head is fitted to."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from verifier_rl.rewards.backends.fitted.features import Subject
from verifier_rl.rewards.backends.fitted.folder import Manifest, instruction_key
from verifier_rl.rewards.data.fingerprints import fingerprint
from verifier_rl.rewards.data.solutions import Problem
from verifier_rl.rewards.errors import unwrap
from verifier_rl.rewards.progress.relabel import progress_curves
from verifier_rl.rewards.protocols import ProgressVerifier, ask_each, checked
from verifier_rl.rewards.rollouts import Rollout
from verifier_rl.rewards.scoring.evidence import Floats, as_contents

_FAILURE_CEILING = 0.7
_FAILED_END_CEILING = 0.3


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


def time_labels(rollout: Rollout) -> Floats:
    """A success's frames run from 0 at its start to 1 where it reached its goal, and stay there."""
    if rollout.goal_step:
        return np.interp(rollout.steps, [0, rollout.goal_step], [0, 1])
    return np.linspace(0, 1, len(rollout.frames))


def rollout_examples(
    rollouts: Sequence[Rollout], manifest: Manifest, teacher: ProgressVerifier | None, size: int
) -> list[Example]:
    """A success, or a rollout of unknown outcome, runs from 0 to 1 in time. A failure stays below 1, and ends low.

    Frames are scored without their past, so a rewind needs no label of its own: it gets the earlier frames' scores.
    """
    curves = progress_curves(rollouts, teacher) if teacher is not None else None
    examples = []
    for index, rollout in enumerate(rollouts):
        count, failed = len(rollout.frames), rollout.success is not None and not rollout.success
        if curves is not None:
            targets = unwrap(curves[index]).tolist()
        elif failed:
            targets = np.linspace(1, _FAILED_END_CEILING, count).clip(max=_FAILURE_CEILING).tolist()
        else:
            targets = time_labels(rollout).tolist()
        subjects = [frame[0] for frame in as_contents(rollout.frames, rollout.name or "frames", size)]
        row = manifest.instructions.index(instruction_key(rollout.task))
        examples.append(Example(fingerprint(rollout), subjects, targets, failed and curves is None, row))
    return examples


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
