"""The in-process back end on a CUDA GPU, on random weights. `make test-gpu` runs these."""

import numpy as np
import pytest
import torch

from verifier_rl import Verifier
from verifier_rl.experiments.bench.timing import noise_frames, words
from verifier_rl.rewards.backends.local.backend import LocalBackend

from support import tiny

pytestmark = pytest.mark.gpu


def verifier(kind, device, compiled=False, dtype=torch.float32, **changes):
    model, processor = tiny.build(kind, **changes)
    backend = LocalBackend(model.to(device, dtype), processor, batch_tokens=1500)
    if compiled:
        torch.compiler.reset()
        backend.engine.compile()
    return Verifier(backend, min_mass=0)


def group(seed):
    rng = np.random.default_rng(seed)
    return words(rng.integers(5, 60), rng), [words(n, rng) for n in rng.integers(1, 150, rng.integers(3, 9))]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen3", {}),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 50, "max_window_layers": 1}),
        ("qwen3_vl", {}),
        ("qwen3_5", {}),
    ],
)
def test_scores_equal_the_cpus(kind, changes, compiled):
    cpu, gpu = verifier(kind, "cpu", **changes), verifier(kind, "cuda", compiled, **changes)
    task, candidates = group(0)
    pairs = [(task, a, b) for a in candidates[:3] for b in candidates[3:]]
    np.testing.assert_allclose(gpu.compare_many(pairs), cpu.compare_many(pairs), atol=1e-4)
    if kind != "qwen3":
        frames = noise_frames(5, 96)
        assert gpu.progress("lift", frames) == pytest.approx(cpu.progress("lift", frames), abs=1e-3)


def test_a_greedy_analysis_gives_the_cpus_score():
    cpu, gpu = (
        verifier("qwen3", device, device == "cuda").with_settings(analysis=True, analysis_tokens=6, temperature=0)
        for device in ("cpu", "cuda")
    )
    assert gpu.score("task", "answer") == pytest.approx(cpu.score("task", "answer"), abs=1e-4)


def test_new_shapes_compile_nothing():
    gpu = verifier("qwen3", "cuda", compiled=True, dtype=torch.bfloat16)
    gpu.rank(*group(0))
    with torch.compiler.set_stance("fail_on_recompile"):
        for seed in range(1, 30):
            assert np.isfinite(gpu.rank(*group(seed)).scores).all()


def test_attention_never_runs_on_cudnn():
    gpu = verifier("qwen3_vl", "cuda", dtype=torch.bfloat16)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        gpu.progress("lift", noise_frames(3, 96))
    kernels = {event.name for event in profile.events() if "_scaled_dot_product" in event.name}
    assert kernels
    assert not any("cudnn" in name for name in kernels)
