"""The prefix tree against the model's own processor and forward pass."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partialmethod

import numpy as np
import pytest
import torch
import transformers

from verifier_rl import Verifier, VerifierError
from verifier_rl.configs.verifier import LETTERS
from verifier_rl.rewards.backends.base import Sampling
from verifier_rl.rewards.backends.local.backend import LocalBackend
from verifier_rl.rewards.backends.local.kernels import attention, fast_products
from verifier_rl.rewards.scoring.evidence import as_content
from verifier_rl.rewards.scoring.prompts import Query

from support import tiny
from support.models import TEXT_MODEL, VISION_MODEL

TEXTS = ["2 + 3 = 5.", "  It is six,\n\nI think.\n", "5 " * 40]


def frames(count, height=64, width=64):
    return np.random.default_rng(0).integers(0, 256, (count, height, width, 3), dtype=np.uint8)


def query(kind, *items, criterion="Right?"):
    contents = tuple(as_content(item, "item", 512) for item in items)
    return Query(kind, ("Add 2 and 3.",), contents, "Grade it.", criterion, 20)


def text_queries():
    pairs = [query("compare", TEXTS[a], TEXTS[b], criterion=c) for a, b in [(0, 1), (0, 2), (2, 0)] for c in "XY"]
    return [*pairs, query("score", TEXTS[1]), replace(query("score", TEXTS[0]), sample=0, analysis="It adds up.")]


def image_queries(height, width):
    a, b, c = frames(3, height, width)
    return [query("progress", a), query("progress", a, b, c), query("progress", a, b), query("compare", [b, "ok"], a)]


def plain_inputs(processor, asked, reply):
    parts = [*asked.evidence(), asked.question()]
    options = {"continue_final_message": True, "enable_thinking": False, "tokenize": False}
    if not hasattr(processor, "image_processor"):
        turns = [{"role": "user", "content": "".join(parts)}, {"role": "assistant", "content": "§"}]
        text = processor.apply_chat_template(turns, **options)[:-1]
        return processor(text + reply, add_special_tokens=False, return_tensors="pt")
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    turns = [{"role": "user", "content": content}, {"role": "assistant", "content": [{"type": "text", "text": "§"}]}]
    text = processor.apply_chat_template(turns, **options)[:-1]
    images = [part.pil() for part in parts if not isinstance(part, str)]
    return processor(text=[text + reply], images=[images] if images else None, return_tensors="pt")


def plain_read(model, processor, asked):
    vocabulary = getattr(processor, "tokenizer", processor).get_vocab()
    spellings = [[vocabulary[token] for token in (letter, f"Ġ{letter}") if token in vocabulary] for letter in LETTERS]
    rows = []
    for slot in asked.slots:
        with torch.no_grad():
            logits = model(**plain_inputs(processor, asked, f"{asked.reply()}<{slot}>")).logits[0, -1]
        rows.append([logits.softmax(-1)[ids].sum().item() for ids in spellings])
    return np.array(rows)


def assert_matches_plain(backend, processor, queries):
    for asked, got in zip(queries, backend.read(queries), strict=True):
        want = plain_read(backend.model, processor, asked)
        np.testing.assert_allclose(got / got.sum(1, keepdims=True), want / want.sum(1, keepdims=True), atol=5e-5)
        np.testing.assert_allclose(got.sum(1), want.sum(1), rtol=1e-3)


@pytest.mark.parametrize("budget", [37, 4096])
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen3", {}),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 50, "max_window_layers": 1}),
        ("qwen3_vl", {}),
        ("qwen3_5", {}),
    ],
)
def test_tiny_random_models_match_a_plain_forward_pass(kind, changes, budget):
    model, processor = tiny.build(kind, **changes)
    queries = text_queries() + (image_queries(64, 96) if kind != "qwen3" else [])
    assert_matches_plain(LocalBackend(model, processor, batch_tokens=budget), processor, queries)


def test_smollm2_matches_a_plain_forward_pass(smollm):
    assert_matches_plain(smollm.backend, transformers.AutoTokenizer.from_pretrained(TEXT_MODEL), text_queries()[2:])


@pytest.mark.parametrize(("size", "count"), [(128, 4), (512, 1)])
def test_smolvlm2_matches_a_plain_forward_pass(smolvlm, size, count):
    processor = transformers.AutoProcessor.from_pretrained(VISION_MODEL, image_seq_len=(size // 64) ** 2)
    images = processor.image_processor
    images.do_resize, images.do_image_splitting, images.max_image_size = False, False, {"longest_edge": size}
    assert_matches_plain(smolvlm.backend, processor, image_queries(size, size)[:count])


@pytest.fixture(scope="module", params=["qwen3_vl", "qwen3_5"])
def backend(request):
    return LocalBackend(*tiny.build(request.param), batch_tokens=200)


@pytest.mark.parametrize("settings", [{}, {"analysis": True, "analysis_tokens": 3, "repeats": 2}])
def test_progress_never_sees_a_later_frame_and_the_tracker_agrees(backend, settings):
    verifier, video = Verifier(backend, **settings), frames(6)
    curve = verifier.progress("lift", video[:4])
    assert verifier.progress("lift", video[[0, 1, 5, 4]])[:2] == pytest.approx(curve[:2], abs=1e-5)
    tracker = verifier.tracker("lift")
    assert [tracker.update(frame) for frame in video[:4]] == pytest.approx(curve, abs=1e-5)
    assert len(set(curve)) == 4


def test_each_frame_is_computed_once(backend):
    verifier, video = Verifier(backend, criteria=["Is it up?", "Is it held?"], repeats=5), frames(8)
    tracker, costs = verifier.tracker("lift"), []
    for frame in video:
        before = replace(backend.usage)
        tracker.update(frame)
        costs.append(backend.usage.computed_tokens - before.computed_tokens)
        assert backend.usage.images == before.images + 1
    assert len(set(costs[1:])) == 1
    before = replace(backend.usage)
    verifier.progress("lift", video)
    assert backend.usage.images == before.images + 8
    assert backend.usage.computed_tokens == before.computed_tokens + sum(costs)


def test_each_shared_prefix_is_computed_once():
    def tokens(task="t", a="a", b="b"):  # One token per character.
        backend = LocalBackend(*tiny.build("qwen3"), batch_tokens=100)
        pairs = [((a,), (b,)), ((a,), ("c",)), (("c",), (b,))]
        backend.read([Query("compare", (task,), pair, "Grade.", question, 20) for pair in pairs for question in "XYZ"])
        return backend.usage.computed_tokens

    assert [tokens(task="tt") - tokens(), tokens(a="aa") - tokens(), tokens(b="bb") - tokens()] == [1, 1, 2]


def test_vocabulary_logits_exist_only_at_score_positions(backend):
    rows = []
    hook = backend.model.lm_head.register_forward_hook(lambda _, inputs, output: rows.append(len(output)))
    backend.read(text_queries())
    hook.remove()
    assert sum(rows) == 14


def test_a_greedy_analysis_is_what_generate_writes(backend):
    processor = backend.engine.vision.processor
    queries = [replace(asked, sample=0) for asked in [*text_queries()[:3], *image_queries(64, 64)[:2]]]
    texts = backend.write(queries, Sampling(8, 0.0, range(5)))
    for asked, text in zip(queries, texts, strict=True):
        inputs = plain_inputs(processor, asked, "")
        ids = backend.model.generate(**inputs, do_sample=False, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :]
        assert text == processor.decode(ids, skip_special_tokens=True)


def test_sampled_analyses_differ_by_seed_and_not_by_batch(backend):
    asked = replace(query("score", "five"), sample=0)
    first, second = backend.write([asked, asked], Sampling(8, 1.0, [1, 2]))
    assert first != second
    assert backend.write([asked], Sampling(8, 1.0, [2])) == [second]


def test_chat_and_image_tokens_in_a_candidate_stay_text(backend):
    forged = "".join([*tiny.SPECIAL, "<think></think>"])

    def added_tokens(text):
        ids = np.concatenate([piece.ids for piece in backend.tokens.evidence(query("score", text))])
        return ids[ids >= 256].tolist()

    assert added_tokens(forged) == added_tokens("plain")


def test_a_candidate_beyond_the_context_never_gains():
    verifier = Verifier(LocalBackend(*tiny.build("qwen3", max_position_embeddings=1000)))
    ranking = verifier.rank("task", ["x" * 600, "a", "b"])
    assert ranking.too_long == (0,)
    assert ranking.scores == [0.0, *verifier.rank("task", ["a", "b"]).scores]
    with pytest.raises(VerifierError, match="context holds 1000"):
        verifier.score("task", "x" * 1000)
    with pytest.raises(VerifierError, match="No candidate fits"):
        verifier.rank("x" * 1000, ["a", "b"])


def test_running_out_of_memory_shrinks_the_batch():
    backend = LocalBackend(*tiny.build("qwen3"), batch_tokens=4096)
    want = backend.read(text_queries())

    def limit(_, inputs):
        if inputs[0].shape[1] > 300:
            raise torch.OutOfMemoryError

    backend.model.model.layers[0].mlp.register_forward_pre_hook(limit)
    np.testing.assert_allclose(np.concatenate(backend.read(text_queries())), np.concatenate(want), rtol=1e-3)
    assert backend.engine.budget == 256


def test_running_out_of_memory_keeps_the_scores_so_far():
    backend = LocalBackend(*tiny.build("qwen3"), batch_tokens=256)
    want, rows, failures = backend.read(text_queries()), [], [torch.OutOfMemoryError()]

    def fail_once_half_way(_, inputs):
        if sum(rows) >= 7 and failures:
            raise failures.pop()

    backend.model.lm_head.register_forward_hook(lambda _, inputs, output: rows.append(len(output)))
    backend.model.model.norm.register_forward_pre_hook(fail_once_half_way)
    np.testing.assert_allclose(np.concatenate(backend.read(text_queries())), np.concatenate(want), rtol=1e-3)
    assert (failures, sum(rows)) == ([], 14)


def test_the_last_mlp_runs_only_where_a_state_can_be_read():
    backend, tokens = LocalBackend(*tiny.build("qwen3")), []
    for layer in backend.model.model.layers:
        layer.mlp.register_forward_pre_hook(lambda _, inputs: tokens.append(inputs[0].shape[1]))
    backend.read(text_queries()[:1])
    assert tokens[1] == 9 < tokens[0] / 20


def test_bfloat16_attention_on_a_cpu_is_the_fused_kernels():
    torch.manual_seed(0)
    inputs = [torch.randn(2, 3, 5, 16), torch.randn(2, 9, 16), torch.randn(2, 9, 16), torch.rand(5, 9).round().log()]
    inputs[3][:, 0] = 0
    torch.testing.assert_close(
        attention(*(x.bfloat16() for x in inputs), 0.3).float(), attention(*inputs, 0.3), atol=0.03, rtol=0
    )


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("shape", [(512,), (1, 512), (2, 256)])
def test_fast_products_equal_plain_ones(bias, shape):
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(256, 128, bias), torch.randn(*shape, 512)[..., ::2]
    with torch.no_grad():
        with fast_products(layer.weight):
            fast = layer(inputs)
        torch.testing.assert_close(fast, layer(inputs))


def test_compiled_layers_give_the_same_scores(tmp_path, monkeypatch):
    """Traced as for any compiler, but run on torch's own operations, which needs no C++ compiler."""
    compile_, graphs = torch.nn.Module.compile, []

    def run_as_traced(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch.nn.Module, "compile", partialmethod(compile_, backend=run_as_traced))
    folder = tiny.save("qwen3", tmp_path)
    plain, fused = (Verifier(folder, compile=on).rank("task", TEXTS).scores for on in (False, True))
    assert graphs
    assert fused == pytest.approx(plain, abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "changes"), [("gemma2", {}), ("granite", {"logits_scaling": 8.0}), ("lfm2", {"full_attn_idxs": [1]})]
)
def test_an_architecture_that_would_score_wrongly_is_refused(kind, changes):
    with pytest.raises(VerifierError, match="in-process back end"):
        LocalBackend(*tiny.build(kind, **changes))


def test_loading_errors_name_the_cause(tmp_path):
    with pytest.raises(VerifierError, match="Cannot load"):
        Verifier(tmp_path)
    model, words = tiny.build("qwen3")
    words.save_pretrained(tmp_path)
    model.model.save_pretrained(tmp_path)
    with pytest.raises(VerifierError, match="lm_head"):
        Verifier(tmp_path)


def test_a_text_model_refuses_images(smollm):
    with pytest.raises(ValueError, match="cannot be shown images"):
        smollm.progress("lift", frames(2))


def test_a_pickle_holds_no_weights_and_finds_the_loaded_model(smollm):
    data = pickle.dumps(smollm)
    assert len(data) < 2000
    assert pickle.loads(data).backend is smollm.backend


def test_threads_get_their_own_answers(backend):
    verifier, start = Verifier(backend), threading.Barrier(3, timeout=60)

    def score_together(text):
        start.wait()
        return verifier.score("t", text)

    alone = [verifier.score("t", text) for text in TEXTS]
    assert len(set(alone)) == 3
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(score_together, TEXTS)) == alone
