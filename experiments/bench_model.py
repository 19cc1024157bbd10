"""The in-process back end, beside the same prompts and model through plain transformers."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from verifier_rl.configs.bench import BenchConfig
from verifier_rl.experiments.timing import noise_frames, seconds, words
from verifier_rl.rewards.backends.base import Memory
from verifier_rl.rewards.backends.local import LocalBackend
from verifier_rl.rewards.prompts import Query
from verifier_rl.rewards.verifier import Verifier

_PLAIN_BATCH = 8


def rank(config: BenchConfig) -> dict[str, Any]:
    """One group, three criteria, both slot orders. The baseline gets one forward pass per prompt, for both scores."""
    verifier, backend, asked = _recording(config.text_model, config, rubric="math", repeats=2)
    rng = np.random.default_rng(0)
    candidates = [words(n, rng) for n in rng.integers(config.lengths[0], config.lengths[1] + 1, config.candidates)]
    before = replace(verifier.usage)
    ours = seconds(verifier.rank, words(200, rng), candidates)
    computed = verifier.usage.since(before).computed_tokens
    prompts = sorted((_ids(backend, query) for query in asked), key=len)
    batches = [prompts[start : start + _PLAIN_BATCH] for start in range(0, len(prompts), _PLAIN_BATCH)]
    count = min(len(batches), -(-config.baseline_prompts // _PLAIN_BATCH)) or len(batches)
    timed = [batches[int((n + 0.5) * len(batches) / count)] for n in range(count)]

    def plain(batch: list[Any]) -> None:
        ids = torch.nn.utils.rnn.pad_sequence([torch.from_numpy(x) for x in batch], batch_first=True)
        with torch.no_grad():
            backend.model(input_ids=ids.to(backend.model.device), use_cache=False, logits_to_keep=1).logits.cpu()

    total = sum(map(len, prompts))
    baseline = sum(seconds(plain, batch) for batch in timed) * total / sum(len(x) for batch in timed for x in batch)
    weights = sum(weight.numel() for weight in backend.engine.decoder.layers.parameters())
    floor = 2 * weights * computed / _matmul_rate(backend.model)
    return {
        "ratio": baseline / ours,
        "seconds": ours,
        "baseline_seconds": baseline,
        "share_of_floor": floor / ours,
        "tokens": computed,
        "baseline_tokens": total,
    }


def progress(config: BenchConfig) -> dict[str, Any]:
    """A causal 10-frame curve. The baseline scores each prefix on its own."""
    verifier, backend, asked = _recording(config.vision_model, config)
    ours = seconds(verifier.progress, "put the ketchup in the basket", noise_frames(10, config.image_size))
    queries = list(asked)
    baseline = sum(seconds(backend.read, [query]) for query in queries)
    return {"ratio": baseline / ours, "seconds": ours, "baseline_seconds": baseline}


def tracker(config: BenchConfig) -> dict[str, Any]:
    verifier, *_ = _recording(config.vision_model, config)
    online = verifier.tracker("put the ketchup in the basket")
    times = [seconds(online.update, frame) for frame in noise_frames(100, config.image_size)]
    early, late = float(np.median(times[7:12])), float(np.median(times[95:]))
    return {"seconds_at_10": early, "seconds_at_100": late, "growth": late / early}


def scaling(config: BenchConfig) -> dict[str, Any]:
    """Ten times the groups, each of two short candidates."""
    verifier, *_ = _recording(config.text_model, config)
    rng = np.random.default_rng(0)
    few, many = (
        seconds(verifier.rank_many, [(words(8, rng), [words(8, rng), words(8, rng)]) for _ in range(n)])
        for n in (8, 80)
    )
    return {"seconds_for_8": few, "seconds_for_80": many, "growth": many / few}


def _recording(model: str, config: BenchConfig, **settings: Any) -> tuple[Verifier, LocalBackend, list[Query]]:
    """A warm verifier, and the list that its queries go into."""
    verifier = Verifier(model, dtype=config.dtype, min_mass=0, **settings)
    asked: list[Query] = []
    backend: Any = verifier.backend
    verifier.score("warm", "up")
    read = backend.read

    def recorded(queries: Sequence[Query], memory: Memory | None = None) -> Any:
        asked.extend(queries)
        return read(queries, memory)

    backend.read = recorded
    return verifier, backend, asked


def _ids(backend: LocalBackend, query: Query) -> Any:
    pieces = backend.tokens.evidence(query) + backend.tokens.question(query) + backend.tokens.replies(query)[0]
    return np.concatenate([piece.ids for piece in pieces])


def _matmul_rate(model: Any) -> float:
    """The best FLOP/s of a large product in the model's precision."""
    side = 2048 if model.device.type == "cpu" else 8192
    matrix, best = torch.randn(side, side, device=model.device, dtype=model.dtype), np.inf
    for _ in range(5):
        start = time.perf_counter()
        torch.nn.functional.linear(matrix, matrix)[0, 0].item()
        best = min(best, time.perf_counter() - start)
    return float(2 * side**3 / best)
