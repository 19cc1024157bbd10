"""Give each run a process of its own through submitit, on this machine or on a Slurm cluster."""

import math
import os
import shlex
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

# Otherwise importing submitit configures logging anew, which closes the handlers of the user's program.
os.environ.setdefault("SUBMITIT_LOG_LEVEL", "NOCONFIG")
import submitit

from verifier_rl.experiments.compare.layout import FAILURE, LOG
from verifier_rl.experiments.runs import records
from verifier_rl.rewards.storage import replacing

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_POLL_SECONDS = 0.5
_MOST_TIME_OUTS = 20
_CENTURY_IN_MINUTES = 100 * 365 * 24 * 60
"""submitit has no job without a time limit."""


@dataclass(frozen=True)
class Job:
    """One run of a comparison. It is pickled to its process, and called there."""

    folder: Path
    train: Callable[[], object]

    def __call__(self) -> None:
        """Train, and leave the traceback of any error in the run's folder."""
        # A run that outlived a killed `compare` still holds the lock, and is waited for.
        with FileLock(self.folder / ".lock"):
            try:
                self.train()
            except Exception:
                (self.folder / FAILURE).write_text(traceback.format_exc(), encoding="utf-8")
                raise


class _SlurmJob(Job):
    """Writes a checkpoint when Slurm pre-empts it, and also requeues itself when its time is nearly up."""

    def __call__(self) -> None:
        requeue, warned = signal.getsignal(signal.SIGUSR2), threading.Event()

        def stop_early(*_: object) -> None:
            warned.set()
            signal.raise_signal(signal.SIGINT)

        signal.signal(signal.SIGUSR2, stop_early)
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.default_int_handler)  # submitit's own handler ignores SIGTERM.
        try:
            super().__call__()
        except KeyboardInterrupt:
            if warned.is_set() and callable(requeue):
                requeue(signal.SIGUSR2, None)
            raise

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        """What submitit requeues: the same job, which resumes from its folder."""
        return submitit.helpers.DelayedSubmission(self)


def run_locally(jobs: Sequence[Job], workers: int, show_progress: Callable[[], None]) -> None:
    """Run the jobs on this machine, `workers` at a time, with its cores divided among them.

    Ctrl-C or SIGTERM asks each running job to stop, waits for it, and raises `KeyboardInterrupt`. A second one kills
    the jobs.
    """
    cores = os.process_cpu_count() or 1
    at_once = max(1, min(workers, len(jobs)))
    threads = max(1, cores // at_once)
    waiting = deque(jobs)
    running: list[_LocalWorker] = []
    with _noting_stop_signals() as signals:
        try:
            while (waiting or running) and not signals:
                while waiting and len(running) < workers:
                    running.append(_LocalWorker(waiting.popleft(), threads))
                time.sleep(_POLL_SECONDS)
                for worker in [worker for worker in running if worker.done()]:
                    running.remove(worker)
                    worker.close()
                    if not signals:
                        _note_failure(worker.job, worker.job.folder / LOG, lambda: "The run's process ended early.")
                show_progress()
        finally:
            while unfinished := [worker for worker in running if not worker.done()]:
                for worker in unfinished:
                    worker.stop(kill=len(signals) > 1)
                time.sleep(_POLL_SECONDS)
            for worker in running:
                worker.close()
    if signals:
        raise KeyboardInterrupt


def run_on_slurm(
    jobs: Sequence[Job], folder: Path, parameters: Mapping[str, object], show_progress: Callable[[], None]
) -> None:
    """Submit all the jobs, with submitit's `parameters` and its files in `folder`, and wait for them.

    The jobs are the cluster's, and go on if this process stops.
    """
    parameters = dict(parameters)
    executor = submitit.AutoExecutor(
        folder, cluster=parameters.pop("cluster", "slurm"), slurm_max_num_timeout=_MOST_TIME_OUTS
    )
    executor.update_parameters(**parameters)
    submitted = [executor.submit(_SlurmJob(job.folder, job.train)) for job in jobs]
    while not all(each.done() for each in submitted):
        time.sleep(_POLL_SECONDS)
        show_progress()
    for job, each in zip(jobs, submitted, strict=True):
        _note_failure(job, each.task(0).paths.stderr, each.exception)


def _note_failure(job: Job, log: Path, other_cause: Callable[[], object]) -> None:
    """If an ended run is not complete, see that its failure file says why, and names its log in the last line."""
    if records.is_complete(job.folder):
        return
    failure = job.folder / FAILURE
    cause = failure.read_text(encoding="utf-8") if failure.exists() else str(other_cause())
    failure.write_text(f"{cause.rstrip()} (log: {log})\n", encoding="utf-8")


class _LocalWorker:
    """A job under submitit's local executor, which starts a controller process that starts the job's.

    The controller answers Ctrl-C by killing its job within a second, too soon for a checkpoint. So it starts with the
    stop signals blocked, and `stop` goes straight to the job's process.
    """

    def __init__(self, job: Job, threads: int) -> None:
        self.job = job
        # Not in the run's folder: the pickled job holds the user's own objects, which may be large or private.
        self._scratch = tempfile.TemporaryDirectory(prefix="verifier-rl-")
        self._pid_file = Path(self._scratch.name, "pid")
        self._asked_to_stop = False
        python = _python_command(job.folder / LOG, threads)
        executor = submitit.LocalExecutor(self._scratch.name, max_pickle_size_gb=math.inf, python=python)
        executor.update_parameters(timeout_min=_CENTURY_IN_MINUTES)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        try:
            self._submitted = executor.submit(_run_in_own_session, job, self._pid_file)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def done(self) -> bool:
        return bool(self._submitted.done())

    def stop(self, *, kill: bool) -> None:
        """Interrupt the job once, or kill it and its children. A job that is still starting needs a later call."""
        with suppress(FileNotFoundError, ProcessLookupError):
            pid = int(self._pid_file.read_text())
            if kill:
                os.killpg(pid, signal.SIGKILL)
            elif not self._asked_to_stop:
                os.kill(pid, signal.SIGINT)
                self._asked_to_stop = True

    def close(self) -> None:
        self._scratch.cleanup()


def _python_command(log: Path, threads: int) -> str:
    """How submitit is to start Python: writing to `log`, with our import path and GPUs, and with limits on threads."""
    defaults = {"OMP_NUM_THREADS": str(threads), "LP_NUM_THREADS": str(threads), "TQDM_DISABLE": "1"}
    variables = {name: os.environ.get(name, default) for name, default in defaults.items()}
    variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        variables["CUDA_VISIBLE_DEVICES"] = os.environ["CUDA_VISIBLE_DEVICES"]
    exports = shlex.join(f"{name}={value}" for name, value in variables.items())
    # submitit sets CUDA_VISIBLE_DEVICES to hide every GPU.
    script = f'unset CUDA_VISIBLE_DEVICES; export {exports}; exec "$@" >> {shlex.quote(str(log))} 2>&1'
    return shlex.join(["/bin/sh", "-c", script, "sh", sys.executable, "-P", "-X", "faulthandler"])


def _run_in_own_session(job: Job, pid_file: Path) -> None:
    """Leave the terminal's process group, so that Ctrl-C arrives once, from `_LocalWorker.stop`."""
    os.setsid()
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)  # submitit's own handler ignores SIGTERM.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    with replacing(pid_file) as partial:
        partial.write_text(str(os.getpid()))
    job()


@contextmanager
def _noting_stop_signals() -> Iterator[list[int]]:
    """A list that grows by each Ctrl-C or SIGTERM, which do nothing else. Only the main thread can catch them."""
    received: list[int] = []
    caught = _STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda number, _: received.append(number)) for number in caught}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
