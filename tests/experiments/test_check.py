"""`verifier-rl check`, and the same checks before `train` and `compare`."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import transformers
from huggingface_hub.errors import GatedRepoError
from hypothesis import assume, given
from hypothesis import strategies as st

from verifier_rl.configs.grpo import GrpoRun
from verifier_rl.configs.presets import load_preset, override
from verifier_rl.experiments.bench.random_models import QWEN3_8B
from verifier_rl.experiments.check import check_run, machine, models
from verifier_rl.experiments.check.grpo import training_memory
from verifier_rl.experiments.cli import main
from verifier_rl.rewards.backends.local.loading import skeleton

from support import tiny
from support.mock_server import MockServer


@pytest.fixture
def server():
    yield (running := MockServer("vllm"))
    running.stop()


@pytest.fixture
def math_run(tmp_path):
    for name, numbers in {"train": range(70), "test": range(70, 73)}.items():
        rows = (json.dumps({"problem": f"{n} + 1?", "answer": str(n + 1)}) for n in numbers)
        (tmp_path / f"{name}.jsonl").write_text("\n".join(rows))
    files = {"data": str(tmp_path / "train.jsonl"), "eval_data": str(tmp_path / "test.jsonl")}
    return replace(load_preset("math-qwen3-8b").run, model=str(tiny.save("qwen3", tmp_path / "policy")), **files)


def failures(run, **settings):
    return {finding.name: finding.text for finding in check_run(run, **settings) if not finding.passed}


def test_a_sound_run_passes_with_no_weights_at_hand(math_run, tmp_path):
    (tmp_path / "policy/model.safetensors").unlink()
    findings = check_run(math_run)
    assert [(x.name, x.passed) for x in findings] == [
        (name, True) for name in ("policy and data", "verifier", "estimate", "memory", "disk")
    ]
    assert "70 problems to train on and 3" in findings[0].text


def test_each_failure_is_found_in_one_go_with_its_fix(math_run, tmp_path, monkeypatch):
    monkeypatch.delenv("VERTEX_API_KEY", raising=False)
    monkeypatch.setattr(machine, "memory_here", lambda: (1e6, "RAM"))
    (tmp_path / "file").touch()
    found = failures(override(math_run, {"verifier": {"model": "vertex:gemini"}}), out=str(tmp_path / "file/run"))
    assert found.keys() == {"verifier", "memory", "disk"}
    assert "set VERTEX_API_KEY" in found["verifier"]
    assert "--generation-batch" in found["memory"]
    assert "--out" in found["disk"]


def test_a_template_that_leaves_no_place_for_the_score_fails(math_run, tmp_path):
    (tmp_path / "policy/chat_template.jinja").write_text("{% for m in messages %}<think>{{ m.content }}{% endfor %}")
    assert "outside its thinking" in failures(math_run)["verifier"]


def test_a_gated_repository_names_the_fix(monkeypatch):
    def refuse(*_):
        raise OSError("gated") from GatedRepoError.__new__(GatedRepoError)

    monkeypatch.setattr(transformers.utils, "cached_file", refuse)
    with pytest.raises(OSError, match=r"google/paligemma is gated.*hf auth login"):
        models.small_file("google/paligemma", "config.json")


def test_downloads_must_fit_the_disk(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10e9))
    models.note_download("nobody/uncached", 16e9, needs := machine.Needs())
    with pytest.raises(OSError, match=r"16\.0 GB.*HF_HOME"):
        needs.check_disk(".")


def test_a_server_is_asked_for_one_score_and_the_run_is_priced(server):
    judge = {"model": "judge", "base_url": server.url, "prices": [1.0, 0.0], "analysis": False, "repeats": 1}
    run = override(load_preset("libero-ketchup").run, {"policy": None, "verifier": judge})
    findings = {finding.name: finding for finding in check_run(run)}
    assert all(finding.passed for finding in findings.values())
    assert ["image/png" in json.dumps(body) for body in server.bodies] == [True]
    assert f"{1_500_000 // 400 * 10:,} requests" in findings["estimate"].text


@pytest.mark.parametrize("command", ["train", "compare"])
def test_a_server_without_logprobs_stops_a_run_before_it_begins(server, tmp_path, command):
    server.fault = lambda n: "no logprobs"
    flags = f"--verifier.model judge --verifier.base-url {server.url} --policy None --out {tmp_path / 'run'}"
    with pytest.raises(SystemExit, match=r"FAILED verifier: .*two-stage"):
        main([command, "libero-ketchup", *flags.split()])
    assert not (tmp_path / "run").exists()


def test_the_math_preset_fits_80_gb_and_a_whole_step_at_once_does_not():
    run, model = load_preset("math-qwen3-8b").run, skeleton(transformers.Qwen3Config(**QWEN3_8B))
    memory = training_memory(run, model, 2100, gpu=True)
    assert {name: round(size / 1e9, 1) for name, size in memory.items()} == {
        "policy": 16.7,
        "optimiser": 1.0,
        "keys and values": 24.6,
    }
    assert training_memory(replace(run, generation_batch=None), model, 128, gpu=True)["keys and values"] == 90 * 2**30


@given(st.integers(1, 64), st.integers(2, 16), st.integers(1, 8), st.integers(16, 200), st.integers(1, 16))
def test_batches_hold_whole_groups_and_divide_a_step(groups, size, processes, limit, micro):
    assume(groups * size % processes == 0)
    run = GrpoRun(groups=groups, group_size=size, generation_batch=limit, micro_batch=micro)
    forward, generated, step = run.batches(processes)
    assert (step * processes, step % generated, generated % forward) == (groups * size, 0, 0)
    assert generated * processes % size == 0
    assert (forward <= micro, generated <= limit) == (True, True)
