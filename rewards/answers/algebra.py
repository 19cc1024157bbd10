"""Computer algebra in worker processes that can be killed.

math-verify's own time-outs need the main thread, and without them one power tower freezes the interpreter. The workers
are plain subprocesses because a daemon process may not start `multiprocessing` children.
"""

import json
import os
import queue
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import IO

from verifier_rl.rewards.errors import VerifierError

TIME_LIMIT = 3.0
"""Seconds for one comparison."""
WORKERS = min(4, os.cpu_count() or 1)
_START_LIMIT = 120.0


class _Worker:
    def __init__(self) -> None:
        script = Path(__file__).with_name("algebra_worker.py")
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(script)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        self._replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self.stop = weakref.finalize(self, _stop, self._process, os.getpid())
        threading.Thread(target=_forward, args=(self._process.stdout, self._replies), daemon=True).start()
        if not self._reply(_START_LIMIT):
            raise VerifierError("The answer checker's worker process did not start; its error is printed above")

    def ask(self, *question: object) -> bytes:
        """The reply, or nothing if the worker ran out of time or died. It is then stopped."""
        assert self._process.stdin is not None
        self._process.stdin.write(json.dumps(question).encode() + b"\n")
        self._process.stdin.flush()
        return self._reply(TIME_LIMIT)

    def alive(self) -> bool:
        return self._process.poll() is None

    def _reply(self, limit: float) -> bytes:
        reply = b""
        try:
            reply = self._replies.get(timeout=limit)
        except queue.Empty:
            pass
        finally:
            if not reply:  # Also on Ctrl-C: a late reply must never answer the next question.
                self.stop()
        return reply


def _forward(stream: IO[bytes], replies: queue.SimpleQueue[bytes]) -> None:
    # Unbuffered, since a buffer's lock, held here, would hang a forked child or the interpreter's exit.
    while chunk := os.read(stream.fileno(), 64):
        replies.put(chunk)
    replies.put(b"")


def _stop(process: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() == owner:
        process.kill()
        process.wait()


@cache
def _slots(pid: int) -> queue.LifoQueue[_Worker | None]:
    """Workers start on demand. A forked process gets its own."""
    slots: queue.LifoQueue[_Worker | None] = queue.LifoQueue()
    for _ in range(WORKERS):
        slots.put(None)
    return slots


def equivalent(given: str | None, expected: str, *, proportional: bool = False) -> bool | None:
    """Whether two LaTeX answers are equal, or None if `expected` cannot be read. With no `given`, it is only read.

    With `proportional`, one may be any multiple of the other but 0. A pair that twice runs out of time differs.
    """
    for _ in range(2):
        with suppress(TimeoutError):
            return _ask(given, expected, proportional)
    return None if given is None else False


@lru_cache(maxsize=65536)
def _ask(*question: object) -> bool | None:
    """A time-out is raised, and so never cached: it may have been the machine's fault."""
    slots = _slots(os.getpid())
    worker = slots.get()
    try:
        worker = worker if worker and worker.alive() else _Worker()
        reply = worker.ask(*question)
    finally:
        slots.put(worker)
    if not reply:
        raise TimeoutError
    return {b"1": True, b"0": False, b"?": None}[reply]
