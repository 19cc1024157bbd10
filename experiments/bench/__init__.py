"""Run the benchmarks, each in a fresh process so that its peak memory is its own."""

import json
import multiprocessing
import os
import platform
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

from verifier_rl.configs.bench import BenchConfig
from verifier_rl.experiments.bench.timing import Measurements, peak_mb
from verifier_rl.experiments.reporting.page import show
from verifier_rl.rewards.storage import write_json

_HOMES = {
    **dict.fromkeys(("rank", "progress", "server", "frame", "rank_gpu", "progress_gpu", "tracker", "scaling"), "model"),
    **dict.fromkeys(("libero", "relabel", "memory", "buffer", "update", "refit", "envs"), "robots"),
    **dict.fromkeys(("video", "lerobot", "fit"), "data"),
    **dict.fromkeys(("reward", "startup", "peer"), "overhead"),
    **dict.fromkeys(("serve", "proxy", "best_of"), "serving"),
}


def run_benchmarks(config: BenchConfig, out: Path | None) -> dict[str, Measurements]:
    """Run the jobs, print each one's measurements, and write them all to `out` as JSON.

    `ratio` is the baseline's time over ours. A job that cannot run is reported, and the others go on.
    """
    results: dict[str, Measurements] = {
        "settings": json.loads(json.dumps(asdict(config))),
        "machine": {"cores": os.cpu_count(), "platform": platform.machine()},
    }
    for job in config.jobs:
        try:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                results[job] = pool.submit(_run, job, config).result()
        except Exception as error:
            results[job] = {"ratio": None, "error": f"{type(error).__name__}: {error}"}
        print(f"{job}: {', '.join(f'{name} {show(value)}' for name, value in results[job].items())}", flush=True)
        if out is not None:
            write_json(out, results)
    return results


def _run(job: str, config: BenchConfig) -> Measurements:
    module = import_module(f"verifier_rl.experiments.bench.{_HOMES[job]}")
    result: Measurements = getattr(module, job)(config)
    result["peak_mb"] = peak_mb()
    if "torch" in sys.modules and (cuda := sys.modules["torch"].cuda).is_initialized():
        result |= {"gpu": cuda.get_device_name(), "peak_gpu_mb": cuda.max_memory_allocated() / 2**20}
    return result
