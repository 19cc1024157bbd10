"""A persistent cache of reads and analyses, around any back end."""

import hashlib
import json
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from verifier_rl.rewards.backends.base import Backend, Memory, Sampling, close_backend
from verifier_rl.rewards.errors import FatalVerifierError, VerifierError
from verifier_rl.rewards.scoring.evidence import Floats, digests
from verifier_rl.rewards.scoring.letters import read_scores
from verifier_rl.rewards.scoring.prompts import Query

FORMAT_VERSION = 1
_APPLICATION = 0x56524C43
_CHUNK = 1024
"""Queries between two writes to the file: a kill loses at most this many."""


class CachedBackend:
    """Answers from a SQLite file what `inner` has answered before. Errors and unreadable scores are never stored.

    Entries are keyed by a hash of the model's identity and the whole prompt, so the file holds neither.
    """

    def __init__(self, inner: Backend, path: Path, min_mass: float) -> None:
        self.inner, self.usage, self.path, self.min_mass = inner, inner.usage, path, min_mass
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._connection() as database:
            database.execute("BEGIN IMMEDIATE")
            if not database.execute("SELECT 1 FROM sqlite_master").fetchone():
                database.execute("CREATE TABLE entries (key BLOB PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID")
                database.execute(f"PRAGMA application_id = {_APPLICATION}")
                database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            owner, version = (database.execute(f"PRAGMA {x}").fetchone()[0] for x in ("application_id", "user_version"))
            if (owner, version) != (_APPLICATION, FORMAT_VERSION):
                raise FatalVerifierError(f"{path} is not a verifier-rl cache of format version {FORMAT_VERSION}")
            database.commit()
            _use_write_ahead_log(database)

    @property
    def identity(self) -> dict[str, Any]:
        """The inner back end's identity."""
        return self.inner.identity

    def read(self, queries: Sequence[Query], memory: Memory | None = None) -> list[Floats | VerifierError]:
        """Each query's letter probabilities, from the file or else from the model."""

        def encode(reading: Floats) -> object:
            unreadable = isinstance(read_scores(reading, self.min_mass, discrete=False), VerifierError)
            return None if unreadable else reading.tolist()

        results = self._through(
            queries, [()] * len(queries), lambda some: self.inner.read([queries[n] for n in some], memory), encode
        )
        return [result if isinstance(result, VerifierError) else np.asarray(result) for result in results]

    def write(
        self, queries: Sequence[Query], sampling: Sampling, memory: Memory | None = None
    ) -> list[str | VerifierError]:
        """Each query's analysis, from the file or else from the model."""

        def compute(some: list[int]) -> list[str | VerifierError]:
            seeds = [sampling.seeds[n] for n in some]
            return self.inner.write([queries[n] for n in some], replace(sampling, seeds=seeds), memory)

        return self._through(
            queries, [(sampling.max_tokens, sampling.temperature, x) for x in sampling.seeds], compute, str
        )

    def fits(self, queries: Sequence[Query], reserve: int) -> list[bool]:
        """Whether each query fits the inner model's context."""
        return self.inner.fits(queries, reserve)

    def close(self) -> None:
        """Closes the inner back end. The file is open only during a call."""
        close_backend(self.inner)

    def _through[T](
        self,
        queries: Sequence[Query],
        settings: Sequence[object],
        compute: Callable[[list[int]], Sequence[T | VerifierError]],
        encode: Callable[[T], object],
    ) -> list[Any]:
        identity = json.dumps(self.identity, sort_keys=True)
        keys = [
            hashlib.sha256(repr((identity, extra, q.levels, q.reply(), q.question(), evidence)).encode()).digest()
            for q, extra, evidence in zip(queries, settings, digests(q.evidence() for q in queries), strict=True)
        ]
        with self._connection() as database:
            rows = [database.execute("SELECT value FROM entries WHERE key = ?", (key,)).fetchone() for key in keys]
            results: list[Any] = [None if row is None else json.loads(row[0]) for row in rows]
        missing = [index for index, row in enumerate(rows) if row is None]
        self.usage.cache_hits += len(keys) - len(missing)
        for start in range(0, len(missing), _CHUNK):
            chunk, entries = missing[start : start + _CHUNK], []
            for index, result in zip(chunk, compute(chunk), strict=True):
                results[index] = result
                if not isinstance(result, VerifierError) and (value := encode(result)) is not None:
                    entries.append((keys[index], json.dumps(value)))
            with self._connection() as database, database:
                database.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?)", entries)
        return results

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        """A new one for each use, so that threads and forked processes never share one."""
        try:
            with closing(sqlite3.connect(self.path, timeout=60)) as database:
                yield database
        except sqlite3.OperationalError as error:  # Such as a full disk. The file is sound.
            raise FatalVerifierError(f"The cache {self.path} cannot be used: {error}") from error
        except (sqlite3.Error, json.JSONDecodeError) as error:
            raise FatalVerifierError(
                f"The cache {self.path} cannot be used: {error}. Move it away to start a new one."
            ) from error


def _use_write_ahead_log(database: sqlite3.Connection) -> None:
    """SQLite's own wait for a lock does not cover this switch, which processes that start together all attempt."""
    for tries_left in reversed(range(100)):
        try:
            database.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError:
            if not tries_left:
                raise
            time.sleep(0.05)
