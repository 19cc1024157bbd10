"""The real commands, shrunk."""

import json
import os
import pickle
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from verifier_rl import ProgressReward, Verifier
from verifier_rl.experiments.cli import main

from support import tiny
from support.fakes import Brightness, Corridor
from support.models import TEXT_MODEL


def run(line):
    main(line.split())


def printed(capsys):
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def record(folder):
    return json.loads((folder / "run.json").read_text())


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


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "Did you mean 'train'"),
        ("train fetc", "Did you mean 'fetch'"),
        ("compare fetch --arms spars", "Did you mean 'sparse'"),
        ("rank missing.csv --model m", "missing.csv"),
        ("progress missing.mp4 --model m", "missing.mp4 does not exist"),
    ],
)
def test_a_mistake_is_one_line(line, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        run(line)
    assert not list(tmp_path.iterdir())


TINY_FLOW = "--flow.demonstrations 1 --flow.updates 20 --evaluation-episodes 1 --sac.updates 1"


def test_sac_on_libero_with_smolvlm2_scoring_real_frames(libero_assets, tmp_path):
    flags = "--fit-rollouts 0 --steps 420 --evaluations 1 --sac.warmup 19 --image-size 128 --frames 3"
    run(f"train libero-ketchup-small {TINY_FLOW} {flags} --loggers csv tensorboard --out {tmp_path}")
    done = record(tmp_path)
    assert (done["complete"], done["curve"][-1]["verifier"]["scored"], done["usage"]["images"]) == (True, 1, 6)
    assert "verifier/scored" in next(tmp_path.glob("logs/*/progress.csv")).read_text()
    assert list(tmp_path.glob("logs/*/events.out.tfevents*"))


def test_a_run_resumes_after_a_kill_and_after_ctrl_c(judge, tmp_path):
    line = (
        f"train fetch {TINY_FLOW} --fit-rollouts 0 --verifier.model {judge} --no-repeatable --image-size 32 --frames 2"
    )
    line += f" --steps 1800 --evaluations 6 --sac.warmup 20 --out {tmp_path}"
    for evaluations, stop in [(2, signal.SIGKILL), (4, signal.SIGINT)]:
        with subprocess.Popen([sys.executable, "-m", "verifier_rl.experiments.cli", *line.split()]) as child:
            while child.poll() is None and not (
                (tmp_path / "run.json").exists() and len(record(tmp_path)["curve"]) >= evaluations
            ):
                time.sleep(0.02)
            time.sleep(0.1)
            os.kill(child.pid, stop)
        assert not record(tmp_path)["complete"]
    assert child.returncode == 130
    run(line)
    buffer = pickle.loads((tmp_path / "checkpoint.pkl").read_bytes())["buffer"]
    assert [point["step"] for point in record(tmp_path)["curve"]] == list(range(0, 1801, 300))
    assert buffer.size() + sum(map(len, buffer._open.values())) == 360
    assert (buffer.rewards[: buffer.size()] < buffer.env_rewards[: buffer.size()] + 1e-9).all()
    with pytest.raises(SystemExit, match="other settings"):
        run(f"{line} --weight 7")


def math_flags(data):
    sizes = "--groups 1 --group-size 2 --new-tokens 8 --eval-limit 2"
    return f"--data {data}/math_train.jsonl --eval-data {data}/math500.jsonl {sizes}"


def test_grpo_on_math_with_smollm2_as_policy_and_verifier(data, tmp_path):
    run(f"train math-small {math_flags(data)} --steps 1 --out {tmp_path}")
    done = record(tmp_path)
    assert (done["verifier"]["model"], done["usage"]["comparisons"]) == (TEXT_MODEL, 2)
    assert done["curve"][-1]["verifier"]["preference"] > 0


def test_the_papers_math_preset_runs_shrunk_and_resumes(data, tmp_path, monkeypatch):
    model = tiny.save("qwen3", tmp_path / "model")
    line = f"train math-qwen3-8b {math_flags(data)} --steps 3 --model {model} --verifier.model {model}"
    line += f" --verifier.analysis-tokens 2 --out {tmp_path}/run"
    real, calls = Verifier.rank_many, []

    def interrupted(self, groups):
        calls.append(groups)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return real(self, groups)

    monkeypatch.setattr(Verifier, "rank_many", interrupted)
    with pytest.raises(SystemExit):
        run(line)
    run(line)
    done = record(tmp_path / "run")
    assert ([point["step"] for point in done["curve"]], len(calls)) == ([0, 1, 2, 3], 4)
    assert done["usage"]["generated_tokens"] > 0
    assert (tmp_path / "run/model/adapter_model.safetensors").exists()


def compared(folder):
    arms = json.loads((folder / "summary.json").read_text())["arms"]
    return {name: (arm["seeds"], bool(arm["verifier_usage"].get("generated_tokens"))) for name, arm in arms.items()}


def test_the_papers_math_comparison_runs_shrunk(data, tmp_path):
    model = tiny.save("qwen3", tmp_path / "model")
    flags = f"{math_flags(data)} --steps 1 --model {model} --verifier.model {model} --verifier.analysis-tokens 2"
    run(f"compare math-qwen3-8b {flags} --seeds 0 --out {tmp_path}/runs")
    assert compared(tmp_path / "runs") == {"sparse": ([0], False), "verifier": ([0], True)}
    assert (tmp_path / "runs/report.html").read_text().count("<pre>") == 2


def test_weights_and_biases_gets_the_trainers_logs(tmp_path, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CACHE_DIR": str(tmp_path)}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    line = f"train fetch {TINY_FLOW} --reward sparse --steps 40 --evaluations 1 --loggers wandb --out {tmp_path}"
    subprocess.run([sys.executable, "-m", "verifier_rl.experiments.cli", *line.split()], check=True)
    assert b"eval/success" in next(tmp_path.glob("wandb/offline-run-*/*.wandb")).read_bytes()
