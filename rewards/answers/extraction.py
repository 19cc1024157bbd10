"""Find the final answer in a response, and the accepted answers in a data set's cell."""

import ast
import re
from contextlib import suppress
from decimal import Decimal
from itertools import pairwise
from numbers import Real
from typing import NamedTuple

import numpy as np

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])\s*")
_BRACES = re.compile(r"\\.|[{}]", re.DOTALL)
_MARKED_LINE = re.compile(r"(?:\A|\s)####[ \t]*([^\n#]+?)\s*(?:<\|\w+\|>\s*)?\Z")
_JOINER = re.compile(r"(?:[\s$,;=*]|\\[()\[\], ]|\\q?quad|\\text\{|\}|\b(?:or|and)\b|\b[a-zA-Z](?:_\{?\d)?\s*=)*")
_MOST_BOXES = 16


class _Box(NamedTuple):
    start: int
    end: int
    content: str | None


def after_thinking(response: str) -> str:
    """What follows the thinking: nothing, if the thinking was never closed."""
    final = response.rpartition("</think>")[2]
    return "" if "<think>" in final else final


def final_answer(response: str) -> str | None:
    """What the last box or `<answer>` tag holds, or else a last line of `#### answer`. None if it is unfinished.

    Boxes that only commas, "and" or "or" join are one answer of several parts, so a hedge matches no single gold.
    """
    text = after_thinking(response)
    if "<answer>" in text:
        inside, closed, rest = text.rpartition("<answer>")[2].partition("</answer>")
        if not _BOX.search(rest if closed else inside):
            return (final_answer(inside) or inside.strip() or None) if closed else None
    if not (boxes := _boxes(text)):
        marked = _MARKED_LINE.search(text[-2000:])
        return marked and marked[1]
    joined = [boxes[-1]]
    for later, earlier in pairwise(reversed(boxes)):
        between = text[earlier.end : later.start]
        if len(between) > 60 or not _JOINER.fullmatch(between) or not re.search(",|;|or|and", between):
            break
        joined.insert(0, earlier)
    return _as_one(joined) if boxes[-1].content else None


def boxed_parts(response: str) -> list[str]:
    """What each of the response's boxes holds, without repeats."""
    return list(dict.fromkeys(box.content for box in _boxes(after_thinking(response)) if box.content))


def gold_answers(gold: object) -> list[str]:
    """The accepted answers in a cell: a number, a bare answer, a worked solution, or a list of those."""
    if isinstance(gold, str) and re.match(r"\s*\[\s*['\"]", gold):
        with suppress(ValueError, SyntaxError):
            gold = ast.literal_eval(re.sub(r"\\(?=[a-zA-Z])(?<!\\\\)", r"\\\\", gold.strip()))
    if isinstance(gold, list | tuple | np.ndarray):
        return [answer for each in gold for answer in gold_answers(each)]
    if isinstance(gold, bool | np.bool_):
        return [str(gold)]
    if isinstance(gold, Real):
        number = Decimal(str(gold))
        return [f"{number:f}"] if number.is_finite() else []
    if not isinstance(gold, str):
        return []
    if boxes := _boxes(gold):
        answer = _as_one(boxes)
    else:
        answer = final_answer(gold) if "<answer>" in gold else gold.rpartition("####")[2].strip()
    return [answer] if answer else []


def _as_one(boxes: list[_Box]) -> str | None:
    return ", ".join(dict.fromkeys(box.content for box in boxes if box.content)) or None


def _boxes(text: str) -> list[_Box]:
    """The last few boxes. One that holds another gives way to it."""
    boxes = [_box_at(text, found) for found in list(_BOX.finditer(text))[-_MOST_BOXES:]]
    return [box for box in boxes if not _BOX.search(box.content or "")]


def _box_at(text: str, opening: re.Match[str]) -> _Box:
    start, inside = opening.span()
    if not text.startswith("{", inside):
        bare = re.compile(r"-?\d+(?:\.\d+)?").match(text, inside)
        return _Box(start, bare.end() if bare else inside, bare and bare.group())
    depth = 0
    for mark in _BRACES.finditer(text, inside):
        depth += {"{": 1, "}": -1}.get(mark.group(), 0)
        if depth == 0:
            return _Box(start, mark.end(), text[inside + 1 : mark.start()].strip() or None)
    return _Box(start, len(text), None)
