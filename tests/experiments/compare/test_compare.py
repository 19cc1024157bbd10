import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from verifier_rl.configs.presets import PRESETS, arm_of, load_preset
from verifier_rl.configs.robot import RobotRun, SacConfig
from verifier_rl.experiments.cli import main
from verifier_rl.experiments.compare import compare
from verifier_rl.experiments.compare.efficiency import Curves, efficiency, passed_through
from verifier_rl.experiments.runs import train

from support.fakes import Brightness, Corridor

STEPS = np.linspace(0, 100, 21)
TARGETS = [0.2, 0.4, 0.6]


def lines(*speeds, ceiling=np.inf, overhead=0):
    return Curves(STEPS, np.minimum(np.outer(speeds, STEPS / 100), ceiling), overhead)


@given(st.floats(0.7, 5))
def test_curves_of_a_known_ratio(speed):
    ratio, interval, used = efficiency(lines(1), lines(speed), TARGETS)
    assert (ratio, interval, used) == (pytest.approx(speed), None, TARGETS)


def test_the_interval_is_over_seeds():
    assert efficiency(lines(1, 1, 1), lines(2, 2, 2), TARGETS)[1] == pytest.approx([2, 2])
    ratio, (low, high), _ = efficiency(lines(0.8, 1, 1.2), lines(1, 2, 3), TARGETS)
    assert 1 < low < ratio == pytest.approx(2)
    assert 2 < high < 3.75


def test_a_target_that_is_never_reached_is_never_filled_in_and_fitting_is_paid_for():
    assert efficiency(lines(1), lines(2, ceiling=0.5), TARGETS) == (pytest.approx(2), None, [0.2, 0.4])
    assert efficiency(lines(1, ceiling=0.1), lines(2), TARGETS) == (None, None, [])
    assert efficiency(lines(1), lines(2, overhead=10), [0.2])[0] == pytest.approx(1)
    assert passed_through(lines(0.6), 2) == pytest.approx([0.2, 0.4])


@pytest.mark.parametrize("name", PRESETS)
def test_only_the_reward_differs_between_arms(name):
    preset = load_preset(name)
    first, *others = (vars(arm_of(preset.run, arm, 3)) for arm in preset.arms)
    assert {key for other in others for key in first if other[key] != first[key]} <= {"reward", "form", "preference"}
    assert first["seed"] == 3


CONFIG = RobotRun(steps=40, evaluations=2, evaluation_episodes=1, sac=SacConfig(updates=1, warmup=30, batch_size=4))


def test_an_own_env_a_failed_seed_a_resume_and_other_settings(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=":")
    summary = compare(CONFIG, tmp_path, seeds=[0], make_env=Corridor, verifier=Brightness(fails=bool))
    assert "the server is down" in summary["arms"]["verifier"]["failed_seeds"]["0"]
    assert "the server is down" in (tmp_path / "report.html").read_text()
    with pytest.raises(SystemExit, match="verifier, seed 0"):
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


def test_success_is_read_under_either_name_and_never_assumed_absent(tmp_path):
    config = replace(CONFIG, reward="sparse", steps=4)
    assert train(config, tmp_path / "a", make_env=lambda: Corridor(flag="success"))["curve"][-1]["success"] == 1
    with pytest.raises(ValueError, match="is_success"):
        train(config, tmp_path / "b", make_env=lambda: Corridor(flag="won"))
