"""A comparison on a real Slurm of one node, which the test starts. `make test-slurm` installs it."""

import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from verifier_rl import Verifier, compare
from verifier_rl.experiments.runs import train
from verifier_rl.experiments.runs.records import last_evaluated_step

from support import killing
from support.waiting import wait_until

pytestmark = pytest.mark.slurm

SETTINGS = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=1
PartitionName=all Nodes={host} Default=YES State=UP
"""


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def slurm(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("slurm")
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        ports = [first.getsockname()[1], second.getsockname()[1]]
    (folder / "slurm.conf").write_text(SETTINGS.format(host="localhost", ports=ports, folder=folder))
    (folder / "key").write_bytes(os.urandom(64))
    (folder / "key").chmod(0o600)
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    monkeypatch.setenv("PYTHONPATH", str(Path(killing.__file__).parents[1]))
    files = [
        f"--key-file={folder}/key",
        f"--socket={folder}/munge",
        f"--pid-file={folder}/pid",
        f"--seed-file={folder}/seed",
    ]
    daemons = [subprocess.Popen(["munged", "--foreground", "--force", *files])]
    try:
        wait_until((folder / "munge").exists)
        daemons += [subprocess.Popen(["slurmctld", "-D"]), subprocess.Popen(["slurmd", "-D", "-N", "localhost"])]
        wait_until(lambda: ask("sinfo", "-h", "-o", "%T") == "idle")
        yield
    finally:
        ask("scancel", "--user=root")
        for daemon in reversed(daemons):
            daemon.terminate()
            daemon.wait()


def test_a_run_that_is_pre_empted_and_then_runs_out_of_time_is_requeued_and_ends_the_same(slurm, tmp_path):
    config, out = replace(killing.CONFIG, steps=1500, evaluations=30), tmp_path / "comparison"
    fitted, run = killing.fit(tmp_path), out / "verifier/seed-0"
    parts = {"make_env": killing.Windy, "verifier": Verifier(fitted)}
    with ThreadPoolExecutor(1) as pool:
        summary = pool.submit(compare, config, out, ["verifier"], [0], slurm={"timeout_min": 60}, **parts)
        # Pre-emption sends what `requeue` does, and the time limit is announced by SIGUSR2.
        for stop in (["scontrol", "requeue"], ["scancel", "--signal=USR2"]):
            before = last_evaluated_step(run)
            wait_until(lambda: last_evaluated_step(run) > before + 50, 300)  # noqa: B023
            job = ask("squeue", "-h", "-o", "%i")
            ask(*stop, job)
            wait_until(lambda: ask("squeue", "-h", "-o", "%T") == "PENDING", 300)
            assert not summary.done()
            ask("scontrol", "update", f"JobId={job}", "StartTime=now")
        assert summary.result()["arms"]["verifier"]["seeds"] == [0]
    train(config, tmp_path / "whole", **parts)
    np.testing.assert_equal(killing.ending(run), killing.ending(tmp_path / "whole"))
