"""Read solutions, with whatever labels they have, and group them by problem."""

import re
from pathlib import Path

from verifier_rl.rewards.data.solutions import Problem, Solution
from verifier_rl.rewards.data.tables import TASK_COLUMNS, Record, read_table
from verifier_rl.rewards.groups.transcripts import read_completion, read_prompt, text_of

_SEVERAL = ("responses", "candidates", "solutions")
_ONE = ("response", "candidate", "completion", "solution")
_STEPS = ("steps", "completions")
_MAYBE_GOLD = ("solutions", "solution")
_LIKE_AN_OUTPUT = re.compile(
    r"(?:^|_)(?:generations?|generated(?:_\w+)?|outputs?|predictions?|preds?|responses?|completions?|attempts?|reply)$"
    r"|^model_(?:answer|solution)s?$"
)
_CORRECT = ("correct", "is_correct", "label", "labels")


def read_solutions(source: str | Path, *, labelled: bool) -> list[Problem]:
    """A row holds one solution, a list of them, a chosen and a rejected one, or one solution's steps."""
    records = read_table(source)
    columns = {name for record in records for name in record.columns}
    grouped: dict[str, list[Solution]] = {}
    ids: dict[str, list[object]] = {}
    for record in records:
        task = record[record.require(TASK_COLUMNS)]
        task = (text_of(read_prompt(task)) if isinstance(task, list) else str(task)).strip()
        solutions = _solutions(record, columns, labelled)
        grouped.setdefault(task, []).extend(solutions)
        ids.setdefault(task, []).extend([record.get("id")] * len(solutions))
    return [
        Problem(task, tuple(solutions), tuple(ids[task]) if "id" in columns else ())
        for task, solutions in grouped.items()
    ]


def _solutions(record: Record, columns: set[str], labelled: bool) -> list[Solution]:
    if "chosen" in record:
        return [Solution(_text(record[record.require([name])]), name == "chosen") for name in ("chosen", "rejected")]
    column = _candidates_column(record, columns)
    if column == "steps" or (column == "completions" and "labels" in record):
        return [_stepwise(record, column, labelled)]
    label = record.require(_CORRECT) if labelled else None
    if column in _ONE:
        return [Solution(_text(record.get(column)), record.boolean(record[label]) if label else None)]
    if not (texts := record.entries(column)):
        raise record.error(f"{column} is an empty list")
    flags = [record.boolean(flag) for flag in record.entries(label)] if label else [None] * len(texts)
    if len(flags) != len(texts):
        raise record.error(f"{len(texts)} {column} have {len(flags)} labels")
    return [Solution(_text(text), flag) for text, flag in zip(texts, flags, strict=True)]


def _candidates_column(record: Record, columns: set[str]) -> str:
    """Data sets keep their gold under `solution`, so that is a candidate only where no other column may be."""
    names = [name for name in (*_SEVERAL, *_STEPS, *_ONE) if name not in _MAYBE_GOLD]
    if name := record.first(names) or next((name for name in _ONE if name in names and name in columns), None):
        return name  # An empty response is a response.
    if columns.intersection(names):
        return record.require(names)
    if others := sorted(filter(_LIKE_AN_OUTPUT.search, columns)):
        raise record.error(f"{others[0]} looks like a model's output. Name the column to be scored response.")
    return "solution" if "solution" in columns and "solutions" not in record else record.require((*names, *_MAYBE_GOLD))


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
        return read_completion(value, thinking_open=False).shown
    return "" if value is None else str(value)
