"""The package's errors."""

from collections.abc import Iterator
from contextlib import contextmanager

_INSTALLED_APART = {"libero": "pip install --no-deps hf-libero==0.1.6"}
"""No extra can bring hf-libero: its cap on MuJoCo rules out every build for this Python."""


class VerifierError(RuntimeError):
    """A score could not be obtained. Batch calls return one in place of each result that is unknown."""


class FatalVerifierError(VerifierError):
    """Trying again cannot help: a wrong key or model, an API without logprobs, or the spending cap."""


class UnknownTaskError(VerifierError):
    """The verifier does not serve this instruction. An audit counts that as a refusal, and not as an outage."""


def unwrap[T](result: T | VerifierError) -> T:
    """The result, or its error raised."""
    if isinstance(result, VerifierError):
        raise result
    return result


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a missing optional dependency into the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        command = _INSTALLED_APART.get(error.name or "", f'pip install "verifier-rl[{extra}]"')
        raise ModuleNotFoundError(f"{error.name} is not installed. Run: {command}", name=error.name) from error
