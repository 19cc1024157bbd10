import json
import os
import pickle
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from verifier_rl.configs.robot import RobotRun, SacConfig
from verifier_rl.experiments.cli import main
from verifier_rl.experiments.compare import compare

from support.fakes import Brightness, Corridor

CONFIG = RobotRun(steps=40, evaluations=2, evaluation_episodes=1, sac=SacConfig(updates=1, warmup=30, batch_size=4))


def test_an_own_env_a_failed_seed_a_resume_and_other_settings(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=":")
    summary = compare(CONFIG, tmp_path, seeds=[0], make_env=Corridor, verifier=Brightness(fails=bool))
    assert "the server is down" in summary["arms"]["verifier"]["failed_seeds"]["0"]
    assert "the server is down" in (tmp_path / "verifier/seed-0/log.txt").read_text()
    assert "the server is down" in (tmp_path / "report.html").read_text()
    with pytest.raises(SystemExit, match=r"verifier, seed 0.*verifier/seed-0/log\.txt"):
        main(["report", str(tmp_path)])
    assert "1 FAILED" in capsys.readouterr().out

    finished = (tmp_path / "sparse/seed-0/run.json").read_text()
    # Through submitit, on its stand-in for a cluster.
    summary = compare(CONFIG, tmp_path, seeds=[0], make_env=Corridor, verifier=Brightness(), slurm={"cluster": "local"})
    assert [(arm["seeds"], arm["final_success"]) for arm in summary["arms"].values()] == [([0], 1.0)] * 2
    assert (tmp_path / "sparse/seed-0/run.json").read_text() == finished
    assert json.loads((tmp_path / "summary.json").read_text()) == summary
    assert all((tmp_path / name).stat().st_size for name in ("curves.png", "curves.svg"))
    with pytest.raises(ValueError, match=r"weight was 1\.0, not 2"):
        compare(replace(CONFIG, weight=2), tmp_path)


SCRIPT = """
from endless import Endless
from verifier_rl import compare
from verifier_rl.configs.robot import RobotRun, SacConfig

config = RobotRun(steps=10**6, evaluations=1, evaluation_episodes=1, sac=SacConfig(warmup=10**6))
compare(config, "out", ["sparse"], [0, 1], workers=1, make_env=lambda: Endless())
"""
ENDLESS = """
import os, pathlib, time
from support.fakes import Corridor

class Endless(Corridor):
    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == 20:
            pathlib.Path("pid").write_text(str(os.getpid()))
        time.sleep(0.01)
        return super().step(action)
"""


def test_sigterm_to_a_script_with_no_main_guard_leaves_a_checkpoint_and_no_process(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=":")
    (tmp_path / "code").mkdir()
    (tmp_path / "code/script.py").write_text(SCRIPT)
    (tmp_path / "code/endless.py").write_text(ENDLESS)
    with subprocess.Popen([sys.executable, "code/script.py"], cwd=tmp_path) as script:
        while script.poll() is None and not (tmp_path / "pid").exists():
            time.sleep(0.05)
        script.terminate()
    assert script.returncode == -signal.SIGINT
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)
    assert pickle.loads((tmp_path / "out/sparse/seed-0/checkpoint.pkl").read_bytes())["buffer"].size() >= 20
    assert not list((tmp_path / "out/sparse/seed-1").iterdir())
    assert not list(tmp_path.rglob("failure.txt"))
