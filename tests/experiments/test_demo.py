"""The demo, with a tiny random model for its verifier. Such a model's audit is chance, so the test sets the verdict."""

import json

import pytest

from verifier_rl import Verifier
from verifier_rl.configs.presets import PRESETS
from verifier_rl.experiments import demo
from verifier_rl.experiments.audit import audit_verifier
from verifier_rl.experiments.cli import main

from support import tiny

PRESET = """
kind = "robot"
env = "metaworld"
task = "drawer-open"
hold = 4
fit_rollouts = 3
image_size = 32
frames = 3
episode_steps = 120
evaluation_episodes = 1
verifier.model = "{model}"
"""


def test_the_demo_trains_on_the_verifier_that_it_fitted_only_if_that_passes_its_audit(tmp_path, monkeypatch, capsys):
    (tmp_path / "small.toml").write_text(PRESET.format(model=tiny.save("qwen3_vl", tmp_path / "model")))
    monkeypatch.setitem(PRESETS, "metaworld", tmp_path / "small.toml")
    monkeypatch.setattr(demo, "_AUDIT_ROLLOUTS", 2)
    verdicts = iter(["fail", "pass"])
    monkeypatch.setattr(demo, "audit_verifier", lambda *given: audit_verifier(*given) | {"verdict": next(verdicts)})
    out = tmp_path / "demo"
    command = ["demo", "--steps", "160", "--out", str(out)]

    with pytest.raises(SystemExit, match="did not pass its audit"):
        main(command)
    assert json.loads((out / "audit.json").read_text())["data"] == {"kind": "rollouts", "count": 2, "held_out": True}
    assert not list(out.rglob("run.json"))

    main(command)
    arms = json.loads((out / "summary.json").read_text())["arms"]
    assert {name: arm["seeds"] for name, arm in arms.items()} == {"sparse": [0], "verifier": [0]}
    run = json.loads((out / "verifier/seed-0/run.json").read_text())
    assert run["verifier"] == Verifier(out / "fitted").backend.identity
    assert run["fit_steps"] > 0
    assert run["curve"][-1]["verifier"]["scored"] >= 1
    printed = capsys.readouterr().out
    for name in ("report.html", "curves.png", "progress.png"):
        assert str(out / name) in printed
        assert (out / name).stat().st_size
