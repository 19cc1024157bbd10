"""Validation that the settings classes share."""

import difflib
import math
from collections.abc import Collection
from numbers import Integral, Real

import numpy as np
from numpy.typing import NDArray


def check_int(name: str, value: object, low: int, high: float = math.inf) -> None:
    """Raise a `ValueError` unless the value is a whole number from `low` to `high`. A bool is not one."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise ValueError(f"{name} must be a whole number {_span(low, high)}, not {value!r}")


def check_number(name: str, value: object, low: float, high: float = math.inf) -> None:
    """Raise a `ValueError` unless the value is a finite number from `low` to `high`."""
    if not isinstance(value, Real) or not math.isfinite(value) or not low <= float(value) <= high:
        raise ValueError(f"{name} must be a number {_span(low, high)}, not {value!r}")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise a `ValueError` unless the value is among the choices, and suggest the closest one."""
    if value not in choices:
        close = difflib.get_close_matches(str(value), choices, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(choices)}."
        raise ValueError(f"Unknown {name} {value!r}. {hint}")


def _span(low: float, high: float) -> str:
    return f"of at least {low}" if high == math.inf else f"from {low} to {high}"


def check_action(env: str, action: NDArray[np.floating], size: int) -> None:
    """Raise a `ValueError` unless the action is a vector of `size` finite numbers."""
    if action.shape != (size,) or not all(map(math.isfinite, action)):
        raise ValueError(f"A {env} action is {size} finite numbers, not {action}")
