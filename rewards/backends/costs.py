"""What requests cost: estimated before a run, and capped during one."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from verifier_rl.configs.verifier import VerifierConfig
from verifier_rl.rewards.backends.base import Memory, Sampling, Usage
from verifier_rl.rewards.errors import FatalVerifierError, VerifierError
from verifier_rl.rewards.scoring.evidence import Floats
from verifier_rl.rewards.scoring.prompts import Query

_TEMPLATE_TOKENS = 40


def rough_tokens(query: Query) -> int:
    """Three bytes of text, or 28 × 28 pixels, to a token. Most tokenizers need somewhat fewer."""
    parts = (*query.evidence(), query.question(), query.reply())
    sizes = (len(x.encode()) / 3 if isinstance(x, str) else x.width * x.height / 28**2 for x in parts)
    return _TEMPLATE_TOKENS + round(sum(sizes))


def sdk_retries(config: VerifierConfig) -> int:
    """None under a spending cap: a try that timed out may be billed, so each must pass the `Meter`."""
    return config.retries if config.max_cost is None else 0


class Meter:
    """Adds each request to a `Usage`, and holds the cost below `max_cost`. Threads may share it."""

    def __init__(self, config: VerifierConfig, usage: Usage) -> None:
        self._config, self._usage = config, usage
        self._reserved, self._lock = 0.0, threading.Lock()

    def count(self, prompt: int, cached: int, generated: int) -> None:
        """Counts one request, with its prompt tokens, those of them that were cached, and its generated tokens."""
        with self._lock:
            self._usage.requests += 1
            self._usage.prompt_tokens += prompt
            self._usage.computed_tokens += prompt - cached
            self._usage.generated_tokens += generated
            self._usage.cost += self._price(prompt, generated)

    @contextmanager
    def reserving(self, prompt: int, generated: int) -> Iterator[None]:
        """Requests in flight count against the cap at their estimated cost."""
        price, cap = self._price(prompt, generated), self._config.max_cost
        with self._lock:
            if cap is not None and self._usage.cost + self._reserved + price > cap:
                raise FatalVerifierError(f"The spending cap is reached: {self._usage.cost:.4g} of max_cost={cap:g}")
            self._reserved += price
        try:
            yield
        finally:
            with self._lock:
                self._reserved -= price

    def _price(self, prompt: int, generated: int) -> float:
        return (prompt * self._config.prices[0] + generated * self._config.prices[1]) / 1e6


class CountingBackend:
    """Counts one request per slot and the longest analyses. Its scores are arbitrary, and only steer the tournament."""

    identity: dict[str, Any] = {"model": "estimate"}  # noqa: RUF012

    def __init__(self, config: VerifierConfig) -> None:
        self.usage, self._rng = Usage(), np.random.default_rng(0)
        self._meter = Meter(config, self.usage)

    def read(self, queries: Sequence[Query], memory: Memory | None = None) -> list[Floats | VerifierError]:
        """Counts a request for each slot, and returns arbitrary distributions."""
        for query in queries:
            for _ in query.slots:
                self._meter.count(rough_tokens(query), 0, 1)
        return [self._rng.dirichlet(np.ones(query.levels), len(query.slots)) for query in queries]

    def write(
        self, queries: Sequence[Query], sampling: Sampling, memory: Memory | None = None
    ) -> list[str | VerifierError]:
        """Counts a request for each query, and returns filler as long as the longest analysis."""
        for query in queries:
            self._meter.count(rough_tokens(query), 0, sampling.max_tokens)
        return ["abc" * sampling.max_tokens] * len(queries)

    def fits(self, queries: Sequence[Query], reserve: int) -> list[bool]:
        """Says that every query fits."""
        return [True] * len(queries)
