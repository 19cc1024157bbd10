"""Call a verifier that may be the user's own object, and trust nothing that it returns."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from verifier_rl.rewards.errors import VerifierError
from verifier_rl.rewards.scoring.evidence import Floats, Frame

_BUGS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    ImportError,
    LookupError,
    NameError,
    NotImplementedError,
    RecursionError,
    TypeError,
)
"""Mistakes in a verifier's code, which no retry cures. Any other error is an outage: a `ValueError` too, as from a
garbled reply."""


class ProgressVerifier(Protocol):
    """What `ProgressReward` needs of a verifier."""

    def progress(self, task: str, frames: Sequence[Frame], /) -> Sequence[float]:
        """One value in [0, 1] per frame."""


class RankingVerifier(Protocol):
    """What `VerifierReward` needs of a verifier."""

    def rank(self, task: Any, candidates: Any, /) -> Any:
        """An object with `scores`: one number per candidate, higher being better."""


def ask_each(verifier: object, method: str, inputs: Sequence[tuple[object, object]]) -> list[Any]:
    """A result or a `VerifierError` for each input, through the verifier's `<method>_many` if it has one."""
    # A subclass that overrides only the single call means that call to be used.
    owner = next((cls for cls in type(verifier).__mro__ if method in vars(cls)), None)
    if inputs and owner and f"{method}_many" in vars(owner):
        results = attempt(getattr(verifier, f"{method}_many"), inputs)
        return [results] * len(inputs) if isinstance(results, VerifierError) else list(results)
    return [attempt(getattr(verifier, method), *arguments) for arguments in inputs]


def checked(values: object, count: int, *, unit: bool) -> Floats | VerifierError:
    """The values, if they are `count` finite numbers, and in [0, 1] where `unit` asks for that."""
    if isinstance(values, VerifierError):
        return values
    try:
        array = np.array(values, np.float64)
    except TypeError, ValueError:
        return VerifierError(f"The verifier must return numbers, not {values!r:.80}")
    if array.shape != (count,):
        return VerifierError(f"The verifier returned values of shape {array.shape} where {count} were due")
    if unit and (np.abs(array - 0.5) <= 0.5 + 1e-6).all():
        return np.minimum(np.maximum(array, 0), 1)
    if not unit and np.isfinite(array).all():
        return array
    return VerifierError(f"The verifier must return {'values in [0, 1]' if unit else 'finite values'}: {array}")


def attempt[T](function: Callable[..., T], *arguments: object) -> T | VerifierError:
    """The call's result, or its outage as a `VerifierError`. A bug is raised."""
    try:
        return function(*arguments)
    except VerifierError as error:
        return error
    except _BUGS:
        raise
    except Exception as error:
        failure = VerifierError(f"{type(error).__name__}: {error}")
        failure.__cause__ = error
        return failure
