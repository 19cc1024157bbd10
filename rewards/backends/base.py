"""What the scoring core needs from a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from verifier_rl.rewards.errors import VerifierError
from verifier_rl.rewards.scoring.evidence import Floats
from verifier_rl.rewards.scoring.prompts import Query


@dataclass
class Usage:
    """Running totals of a verifier's work."""

    comparisons: int = 0
    reads: int = 0
    """Letter distributions read."""
    mass: float = 0.0
    """Their probability on the letters, summed."""
    prompt_tokens: int = 0
    """Tokens in all prompts, as if none were shared."""
    computed_tokens: int = 0
    """Those that were not shared, or not in the server's prefix cache."""
    generated_tokens: int = 0
    images: int = 0
    """Images encoded."""
    requests: int = 0
    """Sent to a server, not counting the SDK's retries."""
    cache_hits: int = 0
    """Queries that the cache answered."""
    cost: float = 0.0

    @property
    def letter_mass(self) -> float | None:
        """The mean probability on the letters."""
        return self.mass / self.reads if self.reads else None

    def since(self, earlier: Usage) -> Usage:
        """The work done after `earlier`, a copy of these totals."""
        return Usage(**{name: value - getattr(earlier, name) for name, value in vars(self).items()})


@dataclass
class Memory:
    """Where a back end may keep an attempt's computed prefix between calls."""

    value: Any = None


@dataclass(frozen=True)
class Sampling:
    """How analyses are sampled."""

    max_tokens: int
    temperature: float
    seeds: Sequence[int]
    """One for each query, so that an analysis does not depend on its batch."""


class Backend(Protocol):
    """A model that gives letter distributions and writes analyses. It may also be `Closable`."""

    usage: Usage

    @property
    def identity(self) -> dict[str, Any]:
        """Which model this is, for run records and cache keys."""

    def read(self, queries: Sequence[Query], memory: Memory | None = None) -> list[Floats | VerifierError]:
        """For each query, [slots, levels] probabilities as the model gave them, not renormalised.

        With a memory, all the queries have the same task, and for progress the same steps. What extends the call
        before is not computed again.
        """

    def write(
        self, queries: Sequence[Query], sampling: Sampling, memory: Memory | None = None
    ) -> list[str | VerifierError]:
        """A sampled analysis for each query."""

    def fits(self, queries: Sequence[Query], reserve: int) -> list[bool]:
        """Whether each query, and `reserve` more tokens, fits the model's context."""


@runtime_checkable
class Closable(Protocol):
    """A back end that holds threads or connections."""

    def close(self) -> None:
        """Releases them. A second call does nothing."""


def close_backend(backend: Backend) -> None:
    """Closes the back end, if it has anything to close."""
    if isinstance(backend, Closable):
        backend.close()
