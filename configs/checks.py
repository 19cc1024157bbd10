"""Validation that the settings classes share."""

import difflib
import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any


def check_int(name: str, value: object, low: int, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise ValueError(f"{name} must be a whole number {_span(low, high)}, not {value!r}")


def check_number(name: str, value: object, low: float, high: float = math.inf) -> None:
    if not isinstance(value, Real) or not math.isfinite(value) or not low <= float(value) <= high:
        raise ValueError(f"{name} must be a number {_span(low, high)}, not {value!r}")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        close = difflib.get_close_matches(str(value), choices, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(choices)}."
        raise ValueError(f"Unknown {name} {value!r}. {hint}")


def _span(low: float, high: float) -> str:
    return f"of at least {low}" if high == math.inf else f"from {low} to {high}"


def check_action(env: str, action: Any, size: int) -> None:
    if action.shape != (size,) or not all(map(math.isfinite, action)):
        raise ValueError(f"A {env} action is {size} finite numbers, not {action}")
