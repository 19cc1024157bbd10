"""Merge the reads of requests that arrive together, since a model in this process runs one batch at a time."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from itertools import islice
from typing import Any

from verifier_rl.rewards.backends.base import Backend, Memory, Sampling
from verifier_rl.rewards.background import DaemonExecutor
from verifier_rl.rewards.errors import VerifierError
from verifier_rl.rewards.scoring.evidence import Floats
from verifier_rl.rewards.scoring.prompts import Query
from verifier_rl.rewards.verifier import Verifier

type _Call = tuple[Sequence[Query], Future[list[Floats | VerifierError]]]


class Passing:
    """A back end that passes every call on to another."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.usage = backend, backend.usage

    @property
    def identity(self) -> dict[str, Any]:
        """The other's."""
        return self.backend.identity

    def read(self, queries: Sequence[Query], memory: Memory | None = None) -> list[Floats | VerifierError]:
        """The other's."""
        return self.backend.read(queries, memory)

    def write(
        self, queries: Sequence[Query], sampling: Sampling, memory: Memory | None = None
    ) -> list[str | VerifierError]:
        """The other's."""
        return self.backend.write(queries, sampling, memory)

    def fits(self, queries: Sequence[Query], reserve: int) -> list[bool]:
        """The other's."""
        return self.backend.fits(queries, reserve)


class _Batching(Passing):
    """One thread reads for all the requests that are waiting.

    Clients that were just answered tend to ask again at once. So it waits for as many as it last had, for at most
    a twentieth of the last batch's time. A lone client never waits.
    """

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self._waiting: list[_Call] = []
        self._arrived, self._reader = threading.Condition(), DaemonExecutor(1, "verifier-batch")
        self._clients, self._wait_until = 0, 0.0

    def read(self, queries: Sequence[Query], memory: Memory | None = None) -> list[Floats | VerifierError]:
        if memory is not None:
            return self.backend.read(queries, memory)
        result: Future[list[Floats | VerifierError]] = Future()
        with self._arrived:
            self._waiting.append((queries, result))
            if len(self._waiting) == 1:
                self._reader.submit(self._read_waiting)
            self._arrived.notify()
        return result.result()

    def _read_waiting(self) -> None:
        with self._arrived:
            self._arrived.wait_for(lambda: len(self._waiting) >= self._clients, self._wait_until - time.monotonic())
            calls, self._waiting = self._waiting, []
        began = time.monotonic()
        self._answer(calls)
        ended = time.monotonic()
        self._clients, self._wait_until = len(calls) + len(self._waiting), ended + (ended - began) / 20

    def _answer(self, calls: list[_Call]) -> None:
        try:
            readings = iter(self.backend.read([query for queries, _ in calls for query in queries]))
        except Exception as error:
            if len(calls) == 1:
                calls[0][1].set_exception(error)
            else:  # One request's fault must not fail the others.
                for call in calls:
                    self._answer([call])
        else:
            for queries, result in calls:
                result.set_result(list(islice(readings, len(queries))))


def on_backend(verifier: Verifier, backend: Backend) -> Verifier:
    """A verifier that asks as this one does, through a back end that wraps its own."""
    other = verifier.with_settings()
    other.backend = backend
    return other


def for_many_threads(verifier: Verifier) -> Verifier:
    """The verifier, with its reads merged. A model on another server takes their requests side by side as it is."""
    return verifier if verifier.config.is_remote else on_backend(verifier, _Batching(verifier.backend))
