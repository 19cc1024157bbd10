"""Read solutions, with whatever labels they have, and group them by problem."""

from pathlib import Path

from verifier_rl.rewards.data.solutions import Problem, Solution
from verifier_rl.rewards.data.tables import TASK_COLUMNS, Record, read_table
from verifier_rl.rewards.groups.transcripts import read_completion, read_prompt, text_of

_SEVERAL = ("responses", "candidates", "solutions")
_ONE = ("response", "candidate", "completion", "solution")
_STEPS = ("steps", "completions")
_CORRECT = ("correct", "is_correct", "label", "labels")


def read_solutions(source: str | Path, *, labelled: bool) -> list[Problem]:
    """A row holds one solution, a list of them, a chosen and a rejected one, or one solution's steps."""
    grouped: dict[str, list[Solution]] = {}
    for record in read_table(source):
        task = record[record.require(TASK_COLUMNS)]
        task = text_of(read_prompt(task)) if isinstance(task, list) else str(task)
        grouped.setdefault(task.strip(), []).extend(_solutions(record, labelled))
    return [Problem(task, tuple(solutions)) for task, solutions in grouped.items()]


def _solutions(record: Record, labelled: bool) -> list[Solution]:
    if "chosen" in record:
        return [Solution(_text(record[record.require([name])]), name == "chosen") for name in ("chosen", "rejected")]
    if not record.first((*_SEVERAL, *_ONE, *_STEPS)) and set(record.columns) & set(_ONE):
        record[_ONE[0]] = ""  # An empty response is a response.
    column = record.require((*_SEVERAL, *_STEPS, *_ONE))
    if column == "steps" or (column == "completions" and "labels" in record):
        return [_stepwise(record, column, labelled)]
    label = record.require(_CORRECT) if labelled else None
    if column in _ONE:
        return [Solution(_text(record[column]), record.boolean(record[label]) if label else None)]
    if not (texts := record.entries(column)):
        raise record.error(f"{column} is an empty list")
    flags = [record.boolean(flag) for flag in record.entries(label)] if label else [None] * len(texts)
    if len(flags) != len(texts):
        raise record.error(f"{len(texts)} {column} have {len(flags)} labels")
    return [Solution(_text(text), flag) for text, flag in zip(texts, flags, strict=True)]


def _stepwise(record: Record, column: str, labelled: bool) -> Solution:
    """`label` is the first wrong step's index or -1; `labels` is one flag per step."""
    steps = tuple(map(_text, record.entries(column)))
    if not steps:
        raise record.error(f"{column} is an empty list")
    if not labelled:
        return Solution("\n\n".join(steps), steps=steps)
    name = record.require(("first_error", "label", "labels"))
    if name == "labels":
        flags = [record.boolean(flag) for flag in record.entries(name)]
        if len(flags) != len(steps):
            raise record.error(f"{len(steps)} steps have {len(flags)} labels")
        first = flags.index(False) if False in flags else -1
    else:
        indices = {str(index): index for index in range(-1, len(steps))}
        if (text := str(record[name]).strip().removesuffix(".0")) not in indices:
            raise record.error(f"{name} must be -1 or the index, from 0, of one of the {len(steps)} steps, not {text}")
        first = indices[text]
    return Solution("\n\n".join(steps), first < 0, steps, first)


def _text(value: object) -> str:
    if isinstance(value, list):
        shown, _ = read_completion(value, thinking_open=False)
        return shown
    return "" if value is None else str(value)
