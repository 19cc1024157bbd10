"""Send many requests at once, in an order that lets a server's prefix cache hit."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from typing import Any

from verifier_rl.rewards.errors import FatalVerifierError, VerifierError
from verifier_rl.rewards.scoring.prompts import Query

_OUTAGE = 3


class Unavailable(VerifierError):
    """The server gave no usable reply, even after retries. Another time it may."""


def leaders(queries: Sequence[Query], per_slot_cache: bool) -> tuple[list[int], list[int | None]]:
    """An order, depth first, and for each query the earlier one that it waits for.

    A server may fill its prefix cache only when a request ends, so one request per shared prefix goes first: per task,
    then per first candidate or attempt, then per pair. An attempt's longest prefix leads, as it holds all the others.
    Where each slot has a cache of its own, a first candidate's requests go one by one, and so stay in one slot.
    """
    numbers: dict[Hashable, int] = {}
    paths = [
        [numbers.setdefault(key, len(numbers)) for key in ((q.task,), (q.task, q.items[0]), (q.task, q.items, q.kind))]
        for q in queries
    ]
    order = sorted(range(len(queries)), key=lambda n: (*paths[n][:2], -len(queries[n].items), paths[n][2]))
    after: list[int | None] = [None] * len(queries)
    first: dict[int, int] = {}
    for index in order:
        path = paths[index][1:2] if per_slot_cache else paths[index]
        after[index] = next((first[node] for node in reversed(path) if node in first), None)
        for node in path:
            first[node] = index if per_slot_cache else first.get(node, index)
    return order, after


def dispatch[T](
    queries: Sequence[Query],
    send: Callable[[int], T],
    pool: Executor,
    width: int,
    per_slot_cache: bool,
    closed: Future[VerifierError],
    patience: float,
) -> list[T | VerifierError]:
    """`send` each query's index. After a fatal error, or three unavailable in a row, nothing more is sent.

    It is fatal too if no request ends for `patience` seconds.
    `closed` gets its result before the pool is shut down. That error then stands for every reply not yet in.
    """
    order, after = leaders(queries, per_slot_cache)
    followers: dict[int | None, list[int]] = defaultdict(list)
    for place, index in enumerate(order):
        followers[after[index]].append(place)
    ready = followers.pop(None, [])
    results: dict[int, T | VerifierError] = {}
    running: dict[Future[T], int] = {}
    stop: VerifierError | None = None
    streak = 0
    while running or (ready and not stop):
        while ready and not stop and len(running) < width:
            index = order[heapq.heappop(ready)]
            try:
                running[pool.submit(send, index)] = index
            except RuntimeError:
                if not closed.done():
                    raise
        awaited: list[Future[Any]] = [*running, closed]
        finished = wait(awaited, patience, FIRST_COMPLETED).done
        if not finished:
            stop = FatalVerifierError(
                f"The server has not answered for {patience:.0f} s. Restart it, or raise `timeout`."
            )
            break
        if closed.done():
            stop = closed.result()
            break
        for future in finished:
            index = running.pop(future)
            try:
                results[index] = future.result()
                streak = 0
            except VerifierError as error:
                results[index] = error
                if isinstance(error, Unavailable):
                    streak += 1
                if isinstance(error, FatalVerifierError) or (streak >= _OUTAGE and not stop):
                    stop = error
            for place in followers.pop(index, ()):
                heapq.heappush(ready, place)
    if stop:
        results = dict.fromkeys(order, stop) | results
    return [results[index] for index in range(len(queries))]
