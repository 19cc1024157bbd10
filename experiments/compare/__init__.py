"""Run arms × seeds, on this machine's cores or through Slurm."""

import os
import shutil
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cloudpickle
from filelock import FileLock
from tqdm import tqdm

from verifier_rl.configs.checks import check_int
from verifier_rl.configs.presets import Run, arm_of
from verifier_rl.experiments.compare.report import FAILURE, FORMAT_VERSION, PLAN, run_folder, write_report
from verifier_rl.experiments.runs import records, train
from verifier_rl.rewards.errors import needs_extra
from verifier_rl.rewards.storage import read_json, write_json


@dataclass(frozen=True)
class _Job:
    config: Run
    folder: Path
    shared: Path
    parts: dict[str, Any]

    def __call__(self) -> None:
        # A run that outlived a killed `compare` still holds the lock, and is waited for.
        with FileLock(self.folder / ".lock"):
            try:
                train(self.config, self.folder, shared=self.shared, **self.parts)
            except Exception:
                (self.folder / FAILURE).write_text(traceback.format_exc(), encoding="utf-8")
                raise

    def record(self) -> dict[str, Any]:
        path = self.folder / records.RECORD
        return read_json(path, records.FORMAT_VERSION) if path.exists() else {"complete": False, "curve": []}


def compare(
    config: Run,
    out: str | os.PathLike[str],
    arms: Sequence[str] = ("sparse", "verifier"),
    seeds: Sequence[int] = (0, 1, 2),
    *,
    workers: int | None = None,
    slurm: Mapping[str, Any] | None = None,
    **parts: Any,
) -> dict[str, Any]:
    """Run what is not finished in `out`, write its report, and return the summary.

    `workers` defaults to one per core, or to one where there is a GPU. `slurm` holds submitit's parameters, such as
    `slurm_partition` and `timeout_min`. `parts` are as for `train`.
    """
    out, config = Path(out).resolve(), replace(config, seed=0)
    jobs = [
        _Job(arm_of(config, arm, seed), run_folder(out, arm, seed), out, parts)
        for seed in dict.fromkeys(seeds)
        for arm in dict.fromkeys(arms)
    ]
    cores = os.process_cpu_count() or 1
    workers = (1 if shutil.which("nvidia-smi") else cores) if workers is None else workers
    check_int("workers", workers, 1)
    _extend_plan(out, config, arms, seeds)
    todo = [job for job in jobs if not job.record()["complete"]]
    for job in todo:
        job.folder.mkdir(parents=True, exist_ok=True)
        (job.folder / FAILURE).unlink(missing_ok=True)

    with ExitStack() as stack, tqdm(total=len(jobs) * config.steps, unit="step", desc=f"{len(jobs)} runs") as bar:
        if slurm is not None:
            running = [_submit(job, out, slurm) for job in todo]
        else:
            pool, threads = ThreadPoolExecutor(workers), max(1, cores // max(1, min(workers, len(todo))))
            children: list[subprocess.Popen[bytes]] = []
            stack.callback(pool.shutdown)
            stack.callback(_interrupt, children)
            stack.callback(pool.shutdown, wait=False, cancel_futures=True)
            running = [pool.submit(_run_here, job, threads, children) for job in todo]
        while True:
            finished = all(run.done() for run in running)
            bar.update(sum(curve[-1]["step"] for job in jobs if (curve := job.record()["curve"])) - bar.n)
            if finished:
                break
            time.sleep(1)
    for job, run in zip(todo, running, strict=True):
        if not job.record()["complete"] and not (job.folder / FAILURE).exists():
            (job.folder / FAILURE).write_text(str(run.exception()), encoding="utf-8")
    return write_report(out)


def _extend_plan(out: Path, config: Run, arms: Sequence[str], seeds: Sequence[int]) -> None:
    """Once a run has started in it, a folder may gain arms and seeds, but never other settings."""
    plan: dict[str, Any] = {"format_version": FORMAT_VERSION, "config": records.plain(config), "runs": {}}
    if (out / PLAN).exists() and any(out.glob(f"*/*/{records.RECORD}")):
        plan = read_json(out / PLAN, FORMAT_VERSION)
        records.refuse_other_settings(out, plan["config"], records.plain(config))
    for arm in arms:
        plan["runs"][arm] = sorted({*plan["runs"].get(arm, ()), *seeds})
    write_json(out / PLAN, plan)


def _run_here(job: _Job, threads: int, children: list[subprocess.Popen[bytes]]) -> None:
    """In a process of its own, so that a crash takes no other run with it, and Ctrl-C reaches it once, from us."""
    limits = dict.fromkeys(("OMP_NUM_THREADS", "LP_NUM_THREADS"), str(threads)) | {"TQDM_DISABLE": "1"}
    script = "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); pickle.load(sys.stdin.buffer)()"
    with (job.folder / "log.txt").open("ab") as log:
        child = subprocess.Popen(
            [sys.executable, "-c", script],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=limits | dict(os.environ),
            start_new_session=True,
        )
    children.append(child)
    child.communicate(cloudpickle.dumps(sys.path) + cloudpickle.dumps(job))
    if child.returncode:
        raise RuntimeError(f"The run's process ended with status {child.returncode}. See log.txt in its folder.")


def _interrupt(children: list[subprocess.Popen[bytes]]) -> None:
    for child in children:
        child.send_signal(signal.SIGINT)


def _submit(job: _Job, out: Path, parameters: Mapping[str, Any]) -> Any:
    with needs_extra("slurm"):
        import submitit

    parameters = dict(parameters)
    executor = submitit.AutoExecutor(out / "slurm", cluster=parameters.pop("cluster", "slurm"))
    executor.update_parameters(**parameters)
    return executor.submit(job)
