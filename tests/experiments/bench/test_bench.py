"""What the benchmarks compare, at toy sizes. No time is asserted."""

import json
from dataclasses import replace

import pytest
import torch

from verifier_rl.configs.bench import BenchConfig
from verifier_rl.experiments.bench import model, random_models
from verifier_rl.experiments.cli import main

SMALL = BenchConfig(candidates=4, lengths=(20, 40), frames=3, image_size=64, baseline_prompts=0)
TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "deepstack_visual_indexes": [0]}


@pytest.fixture(autouse=True)
def restore_the_compiler():
    with torch.compiler.set_stance("default"):
        yield


def on_a_token_clock(monkeypatch, tower):
    """A toy model, and a stopwatch that counts the tokens through its first layer in place of seconds."""
    loaded = random_models.random_model(random_models.TOY, tower, "cpu", torch.bfloat16)
    counts = []
    first_mlp = loaded[0].get_decoder().layers[0].mlp
    first_mlp.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].shape[:-1].numel()))

    def tokens(job, *arguments):
        counts.clear()
        job(*arguments)
        return sum(counts)

    monkeypatch.setattr(model, "seconds", tokens)
    return loaded


def test_the_rank_job_times_the_tokens_that_it_reports(monkeypatch):
    result = model.rank(SMALL, on_a_token_clock(monkeypatch, None))
    assert result["seconds"] == pytest.approx(result["tokens"], rel=0.1)
    assert result["baseline_seconds"] == pytest.approx(result["baseline_tokens"], rel=0.1)  # But for padding.
    assert result["ratio"] > 3


def test_the_progress_job_scales_a_sampled_baseline_to_the_whole(monkeypatch):
    loaded = on_a_token_clock(monkeypatch, TOWER)
    whole = model.progress(SMALL, loaded)
    sampled = model.progress(replace(SMALL, baseline_prompts=1), loaded)
    assert sampled["baseline_seconds"] == pytest.approx(whole["baseline_seconds"], rel=0.02)
    assert 1 < whole["ratio"] < SMALL.frames  # The frames' prompts share their start, and no more than that.


def test_the_shapes_have_the_released_models_sizes():
    for tower, billions in [(None, 8.19), (random_models.QWEN3_VL_8B_TOWER, 8.77)]:
        shaped, _ = random_models.random_model(random_models.QWEN3_8B, tower, "meta", torch.bfloat16)
        assert shaped.num_parameters() / 1e9 == pytest.approx(billions, abs=0.01)


def test_a_job_that_cannot_run_is_marked_and_the_others_go_on(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    main(f"bench --jobs peer rank_gpu startup --out {tmp_path}/bench.json".split())
    results = json.loads((tmp_path / "bench.json").read_text())
    assert [results[job]["ratio"] for job in ("peer", "rank_gpu")] == [None, None]
    assert "error" in results["peer"]
    assert "no CUDA GPU" in results["rank_gpu"]["not_measured"]
    assert results["startup"].keys() == {"import_seconds", "help_seconds", "peak_mb"}
