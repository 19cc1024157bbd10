"""The in-process back end, beside the same prompts and model through plain transformers."""

import math
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import torch
import transformers

from verifier_rl.configs.bench import BenchConfig
from verifier_rl.configs.fit import FitConfig
from verifier_rl.experiments.bench import random_models
from verifier_rl.experiments.bench.random_models import Loaded
from verifier_rl.experiments.bench.timing import Measurements, noise_frames, peak_mb, seconds, words
from verifier_rl.rewards.backends.base import Memory
from verifier_rl.rewards.backends.fitted.backend import FittedBackend
from verifier_rl.rewards.backends.local.backend import LocalBackend
from verifier_rl.rewards.backends.local.kernels import fast_products, plain_products
from verifier_rl.rewards.backends.local.loading import load_model
from verifier_rl.rewards.backends.local.tree import Piece, build_tree
from verifier_rl.rewards.errors import VerifierError
from verifier_rl.rewards.rollouts import Rollout
from verifier_rl.rewards.scoring.evidence import Floats
from verifier_rl.rewards.scoring.prompts import Query
from verifier_rl.rewards.verifier import Verifier
from verifier_rl.trainers.fit import fit_verifier

_PLAIN_BATCH = 8
_TASK = "put the ketchup in the basket"
_NO_GPU: Measurements = {"ratio": None, "not_measured": "there is no CUDA GPU"}


class _Recording(LocalBackend):
    """Keeps the pieces of each prompt that it reads, for the baseline."""

    def __init__(self, loaded: Loaded, config: BenchConfig) -> None:
        super().__init__(*loaded)
        self.prompts: list[list[Piece]] = []
        self.batches: list[list[list[Piece]]] = []
        if config.compile:
            self.engine.compile()

    def read(self, queries: Sequence[Query], memory: Memory | None = None) -> list[Floats | VerifierError]:
        self.prompts += [self._prompt(query) + self.tokens.replies(query)[0] for query in queries]
        self.batches.append([self._prompt(q) + reply for q in queries for reply in self.tokens.replies(q)])
        return super().read(queries, memory)

    def timed(self, call: Callable[..., object], *arguments: object) -> tuple[float, int]:
        """Seconds and tokens computed."""
        self.prompts, self.batches, before = [], [], replace(self.usage)
        result = seconds(call, *arguments), self.usage.since(before).computed_tokens
        torch.compiler.set_stance("force_eager")  # The baseline is plain.
        return result

    def decoder_operations(self) -> int:
        """The FLOPs of the timed call's products and attention, if all that its prompts share is computed once."""
        config, layers = self.engine.decoder.config, self.engine.decoder.layers
        nodes = [node for batch in self.batches for node in build_tree(batch, None)]
        sizes, depths = np.array([(len(node.piece.ids), node.depth) for node in nodes]).T
        pairs = int((sizes * (depths + (sizes + 1) / 2)).sum())
        return _operations(layers, int(sizes.sum()), pairs, config.num_attention_heads * config.head_dim)


def rank(config: BenchConfig, loaded: Loaded | None = None) -> Measurements:
    """One group, three criteria, both slot orders. The baseline gets one forward pass per prompt, for both scores."""
    backend = _Recording(loaded or load_model(config.text_model, dtype=config.dtype), config)
    verifier, rng = Verifier(backend, min_mass=0, rubric="math", repeats=2), np.random.default_rng(0)
    lengths = _lengths(config, rng)
    first_call = seconds(verifier.rank, words(30, rng), [words(n, rng) for n in (17, 40, 23)])
    ours, computed = backend.timed(verifier.rank, words(200, rng), [words(n, rng) for n in lengths])
    prompts = sorted(map(_ids, backend.prompts), key=len)
    batches = [prompts[start : start + _PLAIN_BATCH] for start in range(0, len(prompts), _PLAIN_BATCH)]
    timed = _spread(batches, math.ceil(config.baseline_prompts / _PLAIN_BATCH))

    @torch.no_grad()
    def plain(batch: list[torch.Tensor]) -> None:
        ids = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True).to(backend.model.device)
        backend.model(input_ids=ids, use_cache=False, logits_to_keep=1).logits.cpu()

    plain([ids[:64] for ids in timed[0]])
    total = sum(map(len, prompts))
    timed_tokens = sum(len(ids) for batch in timed for ids in batch)
    baseline = sum(seconds(plain, batch) for batch in timed) * total / timed_tokens
    floor = backend.decoder_operations() / _matmul_rate(backend.model)
    return _beside(ours, baseline, floor) | {"tokens": computed, "baseline_tokens": total, "first_call": first_call}


def progress(config: BenchConfig, loaded: Loaded | None = None) -> Measurements:
    """A causal curve. The baseline encodes and scores each prefix on its own."""
    backend = _Recording(loaded or load_model(config.vision_model, dtype=config.dtype), config)
    frames, verifier = noise_frames(config.frames, config.image_size), Verifier(backend, min_mass=0)
    verifier.progress("warm up", noise_frames(2, config.image_size // 2))
    ours, _ = backend.timed(verifier.progress, _TASK, frames)
    decoder, vision = backend.engine.decoder, backend.engine.vision
    assert vision is not None

    @torch.no_grad()
    def plain(pieces: list[Piece]) -> None:
        ids = _ids(pieces)[None].to(backend.model.device)
        embeddings = decoder.get_input_embeddings()(ids)
        with plain_products():
            images = vision.encode([piece.image for piece in pieces if piece.image])
        embeddings[ids == backend.model.config.image_token_id] = images[:, 0].flatten(0, 1)
        hidden = decoder(inputs_embeds=embeddings, use_cache=False).last_hidden_state
        backend.model.get_output_embeddings()(hidden[:, -1]).cpu()

    timed = _spread(backend.prompts[: len(frames)], config.baseline_prompts)
    baseline = sum(seconds(plain, pieces) for pieces in timed) * len(frames) / len(timed)
    patches, width = (config.image_size // vision.tower.config.patch_size) ** 2, vision.tower.config.hidden_size
    operations = backend.decoder_operations() + len(frames) * _operations(vision.blocks, patches, patches**2, width)
    return _beside(ours, baseline, operations / _matmul_rate(backend.model))


def server(config: BenchConfig) -> Measurements:
    """One group in this process, beside the same call to a server of the same model, with its own prefix cache."""
    if config.text_url is None:
        raise ValueError("Name a server of the text model: --text-url")
    rng = np.random.default_rng(0)
    lengths = _lengths(config, rng)
    group = words(200, rng), [words(n, rng) for n in lengths]
    local = Verifier(config.text_model, dtype=config.dtype, min_mass=0, rubric="math", repeats=2)
    served = Verifier(config.text_model, base_url=config.text_url, timeout=3600, min_mass=0, rubric="math", repeats=2)
    result: dict[str, float] = {}
    for prefix, verifier in {"": local, "baseline_": served}.items():
        verifier.score("warm", "up")
        before = replace(verifier.usage)
        result[f"{prefix}seconds"] = seconds(verifier.rank, *group)
        result[f"{prefix}tokens"] = verifier.usage.since(before).computed_tokens
    return {"ratio": result["baseline_seconds"] / result["seconds"], **result}


def frame(config: BenchConfig) -> Measurements:
    """A fitted verifier's time for a 128 px frame on one thread, with one layer as in the metaworld preset."""
    torch.set_num_threads(1)
    videos = noise_frames(100, 128).reshape(10, 10, 128, 128, 3)
    with tempfile.TemporaryDirectory() as folder:
        rollouts = [Rollout(_TASK, video, True) for video in videos[:3]]
        fit_verifier(rollouts, config.vision_model, folder, FitConfig(layers=1, dtype=config.dtype))
        verifier = Verifier(folder, dtype=config.dtype)
    ours = float(np.median([seconds(verifier.progress, _TASK, video) for video in videos[3:]])) / 10
    assert isinstance(verifier.backend, FittedBackend)
    tower: transformers.PreTrainedModel = verifier.backend.features.network
    patches = (128 // tower.config.patch_size) ** 2
    floor = _operations(tower.encoder.layers, patches, patches**2, tower.config.hidden_size) / _matmul_rate(tower)
    return {"ms": 1000 * ours, "share_of_floor": floor / ours}


def rank_gpu(config: BenchConfig) -> Measurements:
    """Qwen3-8B's shape, with random weights."""
    if not torch.cuda.is_available():
        return dict(_NO_GPU)
    loaded = random_models.random_model(random_models.QWEN3_8B, None, "cuda", torch.bfloat16)
    return rank(replace(config, lengths=(512, 512), baseline_prompts=0), loaded)


def progress_gpu(config: BenchConfig) -> Measurements:
    """Qwen3-VL-8B's shape, with random weights."""
    if not torch.cuda.is_available():
        return dict(_NO_GPU)
    loaded = random_models.random_model(random_models.QWEN3_8B, random_models.QWEN3_VL_8B_TOWER, "cuda", torch.bfloat16)
    return progress(replace(config, baseline_prompts=0), loaded)


def tracker(config: BenchConfig) -> Measurements:
    """How the time of an online tracker's update grows from the 10th frame to the 100th."""
    online = Verifier(config.vision_model, dtype=config.dtype, min_mass=0).tracker(_TASK)
    times = [seconds(online.update, frame) for frame in noise_frames(100, config.image_size)]
    early, late = float(np.median(times[7:12])), float(np.median(times[95:]))
    return {"seconds_at_10": early, "seconds_at_100": late, "growth": late / early}


def scaling(config: BenchConfig) -> Measurements:
    """Groups of 16 × 32 tokens, on a toy model with random weights, so that our own time and memory show."""
    backend = LocalBackend(*random_models.random_model(random_models.TOY, None, "cpu", torch.float32))
    verifier, rng = Verifier(backend, min_mass=0, schedule="ring", criteria=1), np.random.default_rng(0)
    result: dict[str, float] = {}
    for count in (64, 640):
        groups = [(words(32, rng), [words(32, rng) for _ in range(16)]) for _ in range(count)]
        result |= {f"seconds_for_{count}": seconds(verifier.rank_many, groups), f"peak_mb_for_{count}": peak_mb()}
    return {**result, "growth": result["seconds_for_640"] / result["seconds_for_64"]}


def _lengths(config: BenchConfig, rng: np.random.Generator) -> list[int]:
    """Each candidate's tokens."""
    first, *others = rng.integers(config.lengths[0], config.lengths[1] + 1, config.candidates).tolist()
    return [config.one_length or first, *others]


def _spread[T](items: Sequence[T], count: int) -> list[T]:
    """The middle item of each of `count` equal parts. 0 takes all."""
    count = min(len(items), count) or len(items)
    return [items[int((part + 0.5) * len(items) / count)] for part in range(count)]


def _beside(ours: float, baseline: float, floor: float) -> Measurements:
    return {"ratio": baseline / ours, "seconds": ours, "baseline_seconds": baseline, "share_of_floor": floor / ours}


def _ids(pieces: Sequence[Piece]) -> torch.Tensor:
    return torch.from_numpy(np.concatenate([piece.ids for piece in pieces]))


def _operations(layers: torch.nn.ModuleList, tokens: int, pairs: int, width: int) -> int:
    """`pairs` counts each token with each that it attends to, and `width` the numbers in all of a token's queries."""
    return 2 * tokens * sum(weight.numel() for weight in layers.parameters()) + 4 * pairs * width * len(layers)


@torch.no_grad()
def _matmul_rate(model: transformers.PreTrainedModel) -> float:
    """The best FLOP/s of a large product in the model's precision, on either kernel."""
    side = 2048 if model.device.type == "cpu" else 8192
    matrix, best = torch.randn(side, side, device=model.device, dtype=model.dtype), np.inf
    for turn in range(10):
        start = time.perf_counter()
        with fast_products(matrix) if turn % 2 else nullcontext():
            torch.nn.functional.linear(matrix, matrix, None)[0, 0].item()
        best = min(best, time.perf_counter() - start)
    return float(2 * side**3 / best)
