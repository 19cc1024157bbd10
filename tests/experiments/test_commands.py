"""The real commands, shrunk."""

import json

import numpy as np
import pytest

from verifier_rl import ProgressReward, Verifier
from verifier_rl.experiments.cli import main

from support import tiny
from support.fakes import Brightness, Corridor


def run(line):
    main(line.split())


def printed(capsys):
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    return tiny.save("qwen3_vl", tmp_path_factory.mktemp("judge"))


@pytest.fixture
def recorded(tmp_path):
    for length, ending in [(20, "success"), (30, "success"), (6, "timeout")]:
        env = ProgressReward(Corridor(length, ending), Brightness(), record=tmp_path / "rollouts")
        env.reset()
        for _ in range(length):
            *_, info = env.step(0)
    return tmp_path / "rollouts", info["verifier_rl"].episode.rollout


def test_fit_audit_progress_and_relabel(recorded, judge, tmp_path, capsys):
    folder, last = recorded
    run(f"fit {folder} --model {judge} --out {tmp_path}/v --image-size 32")
    run(f"audit {folder} --model {tmp_path}/v --out {tmp_path}/audit")
    assert "flatter" in capsys.readouterr().out
    assert json.loads((tmp_path / "audit/audit.json").read_text())["data"] == {
        "kind": "rollouts",
        "count": 3,
        "held_out": False,
    }
    curve = Verifier(tmp_path / "v").progress("walk", last.frames)
    run(f"progress {folder}/{last.name}.npz --model {tmp_path}/v --picture {tmp_path}/curve.png")
    assert printed(capsys)[0]["progress"] == pytest.approx(curve, abs=1e-4)
    assert (tmp_path / "curve.png").exists()
    run(f"relabel {folder} --model {tmp_path}/v --weight 3")
    [rewards] = [line["rewards"] for line in printed(capsys) if last.name in line["file"]]
    assert rewards == pytest.approx(3 * (np.array(curve[1:]) - 1), abs=1e-4)


def test_rank(judge, tmp_path, capsys):
    (tmp_path / "a.csv").write_text("problem,response\np,one\nq,two\np,three\n")
    run(f"rank {tmp_path}/a.csv --model {judge}")
    first, second = printed(capsys)
    assert first["scores"] == pytest.approx(Verifier(judge).rank("p", ["one", "three"]).scores, abs=1e-5)
    assert (second["problem"], second["best"]) == ("q", 0)
