"""GRPO runs, shrunk."""

import json

import pytest

from verifier_rl import Verifier
from verifier_rl.experiments.cli import main

from support import tiny
from support.models import TEXT_MODEL


def run(line):
    main(line.split())


def record(folder):
    return json.loads((folder / "run.json").read_text())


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
    line += f" --verifier.analysis --verifier.analysis-tokens 2 --out {tmp_path}/run"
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


def test_the_math_preset_judges_itself_and_generates_a_step_in_parts(data, tmp_path, monkeypatch):
    real, sizes = Verifier.rank_many, []
    monkeypatch.setattr(Verifier, "rank_many", lambda self, groups: sizes.append(len(groups)) or real(self, groups))
    model = tiny.save("qwen3", tmp_path / "model")
    flags = f"{math_flags(data)} --groups 4 --generation-batch 4 --steps 1 --model {model}"
    run(f"train math-qwen3-8b {flags} --out {tmp_path}/run")
    assert (sizes, [point["step"] for point in record(tmp_path / "run")["curve"]]) == ([2, 2], [0, 1])


def compared(folder):
    arms = json.loads((folder / "summary.json").read_text())["arms"]
    return {name: (arm["seeds"], bool(arm["verifier_usage"].get("generated_tokens"))) for name, arm in arms.items()}


def test_the_papers_math_comparison_runs_shrunk(data, tmp_path):
    model = tiny.save("qwen3", tmp_path / "model")
    flags = f"{math_flags(data)} --steps 1 --model {model} --verifier.model {model}"
    flags += " --verifier.analysis --verifier.analysis-tokens 2"
    run(f"compare math-qwen3-8b {flags} --seeds 0 --out {tmp_path}/runs")
    assert compared(tmp_path / "runs") == {"sparse": ([0], False), "verifier": ([0], True)}
    assert (tmp_path / "runs/report.html").read_text().count("<pre>") == 2
