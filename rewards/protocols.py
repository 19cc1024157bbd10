"""Call a verifier that may be the user's own object, and trust nothing that it returns."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from verifier_rl.rewards.errors import VerifierError
from verifier_rl.rewards.scoring.evidence import Floats


class ProgressVerifier(Protocol):
    def progress(self, task: str, frames: Any, /) -> Sequence[float]:
        """One value in [0, 1] per frame."""


class RankingVerifier(Protocol):
    def rank(self, task: Any, candidates: Any, /) -> Any:
        """An object with `scores`: one number per candidate, higher being better."""


def ask_each(verifier: object, method: str, inputs: Sequence[tuple[Any, Any]]) -> list[Any]:
    """A result or a `VerifierError` for each input, through the verifier's `<method>_many` if it has one."""
    # A subclass that overrides only the single call means that call to be used.
    owner = next((cls for cls in type(verifier).__mro__ if method in vars(cls)), None)
    if inputs and owner and f"{method}_many" in vars(owner):
        results = _attempt(getattr(verifier, f"{method}_many"), inputs)
        return [results] * len(inputs) if isinstance(results, VerifierError) else list(results)
    return [_attempt(getattr(verifier, method), *arguments) for arguments in inputs]


def checked(values: Any, count: int, *, unit: bool) -> Floats | VerifierError:
    """The values, if they are `count` finite numbers, and in [0, 1] where `unit` asks for that."""
    array = values if isinstance(values, VerifierError) else _attempt(np.array, values, np.float64)
    if isinstance(array, VerifierError):
        return array
    if array.shape != (count,):
        return VerifierError(f"The verifier returned values of shape {array.shape} where {count} were due")
    if not np.isfinite(array).all() or (unit and np.abs(array - 0.5).max() > 0.5 + 1e-6):
        return VerifierError(f"The verifier must return {'values in [0, 1]' if unit else 'finite values'}: {array}")
    numbers: Floats = array.clip(0, 1) if unit else array
    return numbers


def _attempt(function: Any, *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except VerifierError as error:
        return error
    except Exception as error:
        failure = VerifierError(f"{type(error).__name__}: {error}")
        failure.__cause__ = error
        return failure
