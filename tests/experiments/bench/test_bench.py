"""What the benchmarks compare, at toy sizes. No time is asserted."""

import json

import pytest
import torch

from verifier_rl.configs.bench import BenchConfig
from verifier_rl.experiments.bench import model as bench_model
from verifier_rl.experiments.bench import random_models
from verifier_rl.experiments.cli import main

SMALL = BenchConfig(candidates=4, lengths=(20, 40), frames=3, image_size=64, baseline_prompts=0)
TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "deepstack_visual_indexes": [0]}


@pytest.fixture(autouse=True)
def restore_the_compiler():
    with torch.compiler.set_stance("default"):
        yield


def test_the_gpu_jobs_run_on_a_toy_shape():
    ranked = bench_model.rank(SMALL, random_models.random_model(random_models.TOY, None, "cpu", torch.bfloat16))
    assert 0 < ranked["tokens"] < ranked["baseline_tokens"] / 3
    curve = bench_model.progress(SMALL, random_models.random_model(random_models.TOY, TOWER, "cpu", torch.bfloat16))
    for result in (ranked, curve):
        assert result["ratio"] == result["baseline_seconds"] / result["seconds"]


def test_the_shapes_have_the_released_models_sizes():
    for tower, billions in [(None, 8.19), (random_models.QWEN3_VL_8B_TOWER, 8.77)]:
        model, _ = random_models.random_model(random_models.QWEN3_8B, tower, "meta", torch.bfloat16)
        assert model.num_parameters() / 1e9 == pytest.approx(billions, abs=0.01)


def test_a_job_that_cannot_run_is_marked_and_the_others_go_on(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    main(f"bench --jobs peer rank_gpu startup --out {tmp_path}/bench.json".split())
    results = json.loads((tmp_path / "bench.json").read_text())
    assert [results[job]["ratio"] for job in ("peer", "rank_gpu")] == [None, None]
    assert "error" in results["peer"]
    assert "no CUDA GPU" in results["rank_gpu"]["not_measured"]
    assert results["startup"].keys() == {"import_seconds", "help_seconds", "peak_mb"}
