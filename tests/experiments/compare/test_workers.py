"""Local workers, on jobs that train nothing."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from verifier_rl.experiments.compare.workers import Job, run_locally


@pytest.mark.parametrize("gpus", [None, "2,3"])
def test_a_crash_stops_no_other_job_and_each_gets_its_share_of_the_machine(tmp_path, monkeypatch, gpus):
    for name in ("OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    if gpus:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 6)
    crashed, fine = tmp_path / "a crash", tmp_path / "fine"

    def crash():
        print("last words")
        os.kill(os.getpid(), signal.SIGKILL)

    def finish():
        (fine / "run.json").write_text(json.dumps({"format_version": 1, "complete": True, "env": seen()}))

    def seen():
        return [os.environ.get(name) for name in ("OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")]

    crashed.mkdir()
    fine.mkdir()
    workers = 2 if gpus else 1
    run_locally([Job(crashed, crash), Job(fine, finish)], workers, lambda: None)
    assert json.loads((fine / "run.json").read_text())["env"] == [str(6 // workers), gpus]
    assert not (fine / "failure.txt").exists()
    assert str(crashed / "log.txt") in (crashed / "failure.txt").read_text()
    assert "last words" in (crashed / "log.txt").read_text()


SLOW_TO_STOP = """
import os, sys, time
from pathlib import Path
from verifier_rl.experiments.compare.workers import Job, run_locally

def train(seconds=float(sys.argv[1])):
    try:
        Path("pid").write_text(str(os.getpid()))
        time.sleep(60)
    except KeyboardInterrupt:
        Path("stopping").touch()
        time.sleep(seconds)
        Path("checkpoint").touch()

run_locally([Job(Path.cwd(), train)], 1, lambda: None)
"""


@pytest.mark.parametrize(("seconds", "presses_after"), [(2, ["pid"]), (60, ["pid", "stopping"])])
def test_ctrl_c_waits_for_a_slow_checkpoint_and_a_second_one_does_not(tmp_path, seconds, presses_after):
    command = [sys.executable, "-c", SLOW_TO_STOP, str(seconds)]
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True) as script:
        for name in presses_after:
            while script.poll() is None and not (tmp_path / name).exists():
                time.sleep(0.05)
            os.killpg(script.pid, signal.SIGINT)  # As a terminal does.
    assert (tmp_path / "checkpoint").exists() == (len(presses_after) == 1)
    for group in (script.pid, int((tmp_path / "pid").read_text())):
        with pytest.raises(ProcessLookupError):
            os.killpg(group, 0)
