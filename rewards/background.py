"""A thread pool that does not keep the process alive."""

import functools
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

type _Job = tuple[Future[Any], Callable[[], object]]
type _Jobs = queue.SimpleQueue[_Job | None]  # None tells the threads to end.


class DaemonExecutor(Executor):
    """Runs calls on daemon threads, so that the process can exit while one of them hangs.

    `ThreadPoolExecutor` joins its threads at exit, and so waits for every request to a dead server. Here, threads start
    when there is work for them, and last until `shutdown`, or until the executor is garbage-collected.

    Args:
        workers: The most threads that run at once.
        name: What the threads' names start with.
    """

    def __init__(self, workers: int, name: str) -> None:
        if workers < 1:
            raise ValueError(f"workers must be at least 1, not {workers}.")
        self._workers = workers
        self._name = name
        self._jobs: _Jobs = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._closed = False
        weakref.finalize(self, self._jobs.put, None)

    def submit[**P, T](self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Queues `fn(*args, **kwargs)`, and returns the future of its result."""
        future: Future[T] = Future()
        with self._lock:
            if self._closed:
                raise RuntimeError(f"The {self._name} threads have been shut down.")
            self._jobs.put((future, functools.partial(fn, *args, **kwargs)))
            if not self._idle.acquire(blocking=False) and len(self._threads) < self._workers:
                name = f"{self._name}-{len(self._threads)}"
                thread = threading.Thread(target=_work, args=(self._jobs, self._idle), name=name, daemon=True)
                thread.start()
                self._threads.append(thread)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Refuses new calls, and ends the threads once the queue is empty.

        Args:
            wait: Whether to return only when the threads have ended.
            cancel_futures: Whether to cancel the calls that have not started.
        """
        with self._lock:
            self._closed = True
            waiting = _drain(self._jobs) if cancel_futures else []
            self._jobs.put(None)
        for future, _ in waiting:
            future.cancel()
            future.set_running_or_notify_cancel()  # Wakes callers of `concurrent.futures.wait`.
        if wait:
            for thread in self._threads:
                if thread is not threading.current_thread():
                    thread.join()


def _drain(jobs: _Jobs) -> list[_Job]:
    taken: list[_Job] = []
    while True:
        try:
            job = jobs.get_nowait()
        except queue.Empty:
            return taken
        if job is not None:
            taken.append(job)


def _work(jobs: _Jobs, idle: threading.Semaphore) -> None:
    while (job := jobs.get()) is not None:
        _run(*job, idle)
        del job  # A waiting thread must not keep the executor's owner alive through its last call.
    jobs.put(None)  # For the next thread.


def _run(future: Future[Any], call: Callable[[], object], idle: threading.Semaphore) -> None:
    if not future.set_running_or_notify_cancel():
        idle.release()
        return
    # The thread counts as idle before the result shows, so a caller that submits again at once reuses it.
    try:
        result = call()
    except BaseException as error:
        idle.release()
        future.set_exception(error)
        del future, call  # The traceback holds this frame, and would close a cycle through them.
    else:
        idle.release()
        future.set_result(result)
