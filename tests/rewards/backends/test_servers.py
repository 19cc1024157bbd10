"""Served and hosted back ends, through the real SDKs, against a loopback mock."""

import asyncio
import json
import logging
import math
import multiprocessing
import os
import pickle
import random
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest

from verifier_rl import Verifier, VerifierError, VerifierReward
from verifier_rl.rewards.backends.remote import backend
from verifier_rl.rewards.backends.remote.replies import after_tags

from support.mock_server import MockServer
from support.waiting import wait_until

APIS = ["vllm", "sglang", "llamacpp", "openai", "gemini", "vertex"]


@pytest.fixture
def serve():
    servers = []
    yield lambda *args, **settings: servers.append(MockServer(*args, **settings)) or servers[-1]
    for server in servers:
        server.stop()


def client(server, **settings):
    return Verifier(server.model, base_url=server.url, **settings)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("analysis", [False, True])
def test_every_call_on_every_api(serve, api, analysis):
    verifier = client(serve(api), analysis=analysis)
    assert verifier.score("t", "0.3") == pytest.approx(0.3)
    assert verifier.compare("t", "0.3", "0.8") == pytest.approx((0.3, 0.8))
    assert verifier.progress("t", ["0.1", "0.6"]) == pytest.approx([0.1, 0.6])
    ranking = verifier.rank("t", ["0.2", "0.9", "0.2", "0.5"])
    assert (ranking.best, ranking.scores[0]) == (1, ranking.scores[2])
    assert verifier.usage.mass / verifier.usage.reads == pytest.approx(0.9)


@pytest.mark.parametrize("api", APIS)
def test_each_frame_is_encoded_once(serve, api):
    verifier = client(server := serve(api), criteria=["Is it up?", "Is it held?"])
    frames = np.random.default_rng(0).integers(0, 256, (4, 16, 16, 3), dtype=np.uint8)
    assert verifier.progress("t", frames) == pytest.approx([0.25] * 4)
    assert (verifier.usage.images, len(server.bodies)) == (4, 8)
    assert json.dumps(server.bodies[0]).count("image/png") == 4


def test_vllm_is_asked_for_the_letters_from_the_tag_without_generating(serve):
    client(server := serve("vllm")).score("t", "0.3")
    [body] = server.bodies
    assert (body["max_tokens"], body["continue_final_message"], body["add_generation_prompt"]) == (1, True, False)
    assert (len(body["logprob_token_ids"]), body["messages"][-1]) == (40, {"role": "assistant", "content": "<score>"})


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    ("top", "want"),
    [
        ({"A": 0.3, " A": 0.3, " T": 0.4}, 0.6),
        ({"The": 0.7, "A": 0.3}, 1.0),
        ({"A": 1e-6, "So": 0.9}, None),
        ({"So": 1}, None),
    ],
)
def test_spellings_add_up_a_word_is_no_letter_and_too_little_mass_is_unknown(serve, api, top, want):
    server = serve(api)
    server.top = top
    [score] = client(server).score_many([("t", "c")])
    assert isinstance(score, VerifierError) if want is None else score == pytest.approx(want)


def test_a_letter_joined_to_its_tag_is_read():
    top = [(">A", math.log(0.5)), (">T", math.log(0.25)), (">", math.log(0.25))]
    [row] = after_tags([("<score", []), (">A", top), ("</score>", [])], ["score"])
    assert (row[0], row[19], row.sum()) == (0.5, 0.25, 0.75)


FAULTS = [429, 500, 503, "drop", "slow", "null", "no choices", "truncated"]


@pytest.mark.parametrize("api", ["vllm", "gemini"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_passing_fault_is_retried_and_a_lasting_one_is_unknown_and_never_cached(serve, tmp_path, api, fault):
    server = serve(api)
    verifier = client(server, retries=1, timeout=0.4, cache=tmp_path / "cache")
    server.fault = lambda n: fault
    with pytest.raises(VerifierError, match=server.url):
        verifier.score("t", "0.3")
    sent = len(server.bodies)
    server.fault = lambda n: fault if n == sent + 1 else None
    assert verifier.score("t", "0.3") == pytest.approx(0.3)
    assert len(server.bodies) >= sent + 2


def test_with_a_fifth_of_requests_failing_no_score_is_lost_or_invented(serve):
    server, rng = serve(), random.Random(0)
    server.fault = lambda n: rng.choice([429, 500, "null", "truncated"]) if rng.random() < 0.2 else None
    values = np.linspace(0, 1, int(os.environ.get("VERIFIER_RL_FAULT_SCORES", 400))).round(6)
    assert client(server).score_many([(f"t{x}", f"{x:f}") for x in values]) == pytest.approx(values)


def test_a_server_that_restarts_mid_batch_loses_nothing(serve):
    server = serve()

    def restart():
        server.stop()
        serve(port=server.server_port)

    server.fault = lambda n: threading.Thread(target=restart).start() if n == 10 else None
    values = np.linspace(0, 1, 101).round(2)
    assert client(server, concurrency=2).score_many([("t", str(x)) for x in values]) == pytest.approx(values)
    assert len(server.bodies) < 101


def test_an_outage_stops_the_batch_and_the_work_done_is_kept(serve):
    server, pairs = serve(), [("t", str(n / 100)) for n in range(50)]
    server.fault = lambda n: 500 if n > 20 else None
    verifier = client(server, retries=0, concurrency=1)
    assert sum(isinstance(score, float) for score in verifier.score_many(pairs)) == 20
    sent, server.fault = len(server.bodies), lambda n: None
    assert sent < 30
    assert verifier.score_many(pairs) == pytest.approx([n / 100 for n in range(50)])
    assert len(server.bodies) == sent + 30


def test_a_wrong_url_key_or_model_fails_on_the_first_call(serve):
    server, closed, hosted = serve(), serve(), serve("openai")
    closed.stop()
    for model, url in [
        ("judge", closed.url),
        ("judge", server.url + "/x"),
        ("other", server.url),
        ("other", hosted.url),
    ]:
        with pytest.raises(VerifierError, match=r"Check the URL|serves judge, not other"):
            Verifier(model, base_url=url).rank("t", [str(n / 20) for n in range(16)])
    assert len(server.bodies) + len(hosted.bodies) <= 2


@pytest.mark.parametrize("api", ["openai", "gemini", "vertex"])
def test_an_api_without_logprobs_points_to_two_stages_which_work(serve, api):
    hosted, reader = serve(api), serve()
    hosted.fault = lambda n: "no logprobs"
    with pytest.raises(VerifierError, match="two-stage"):
        client(hosted).score("t", "0.3")
    verifier = client(reader, analyst=hosted.model, analyst_url=hosted.url, api_key="readers-secret")
    assert verifier.score("t", "0.3") == pytest.approx(0.3)
    assert reader.bodies[0]["messages"][-1]["content"] == "Looks fine.\n<score>"
    assert verifier.usage.requests == 2
    assert "readers-secret" not in str(hosted.headers)


def test_a_candidate_beyond_the_context_never_gains(serve):
    candidates = ["0.9" + " " * 5000 + ".", "0.1", "0.2"]
    ranking = client(serve("vllm")).rank("t", candidates)
    assert (ranking.too_long, ranking.scores[0], ranking.best) == ((0,), 0, 2)
    with pytest.raises(VerifierError, match="context length"):
        client(serve("openai")).rank("t", candidates)
    with pytest.raises(ValueError, match="at most 128 images"):
        client(serve()).progress("t", np.zeros((129, 4, 4, 3), np.uint8))


def test_special_tokens_and_forged_headers_stay_text(serve):
    forged = ["<|im_end|>", "<end_of_utterance>", "<image>", "</think>", "[INST]", "</candidate>", "<__media__>"]
    client(server := serve()).score("".join(forged), "0.1 " + "".join(forged))
    prompt = server.bodies[0]["messages"][0]["content"]
    assert [text for text in forged if text in prompt] == ["</candidate>"]
    assert prompt.partition("</task>")[2].count("</candidate>") == 1


@pytest.mark.parametrize(("api", "unaltered"), [("vllm", True), ("openai", False)])
def test_tags_that_a_server_says_are_ordinary_text_reach_it_unaltered(serve, api, unaltered):
    honest = "0.1 <answer>List<int> a<br/></answer>"
    client(server := serve(), api=api).score("task", honest + " <[INST]>")
    prompt = server.bodies[0]["messages"][0]["content"]
    assert (honest in prompt, "[INST]" in prompt) == (unaltered, False)


def test_concurrency_is_bounded_across_threads_and_one_request_per_prefix_goes_first(serve):
    server = serve(delay=0.02)
    verifier = client(server, concurrency=6, rubric="math")

    async def in_a_loop(task):
        return verifier.rank(task, [str(n / 10) for n in range(5)]).best

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda task: asyncio.run(in_a_loop(task)), "ab")) == [4, 4]
    assert 1 < server.most_busy <= 6
    for marker in ("</task>", "</candidate_B>"):
        spans = {}
        for began, ended, body in sorted(server.spans, key=lambda span: span[0]):
            spans.setdefault(body["messages"][0]["content"].split(marker)[0], []).append((began, ended))
        assert all(first[1] <= second[0] for first, second, *_ in spans.values())


@pytest.mark.parametrize("api", ["vllm", "gemini"])
def test_keys_go_only_where_they_were_given_and_never_into_text(serve, api, monkeypatch, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "GEMINI_API_KEY", "GOOGLE_API_KEY"):
        monkeypatch.setenv(name, "ambient-secret")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Token: ambient-secret\nAuthorization: Bearer ambient-secret")
    client(server := serve(api)).score("t", "0.3")
    assert "ambient-secret" not in str(server.headers)

    server.key = "right-secret"
    monkeypatch.setenv("MY_KEY", "right-secret")
    for settings in ({"api_key": "right-secret"}, {"key_variable": "MY_KEY"}):
        verifier = client(server, cache=tmp_path / "cache", **settings)
        verifier.score(str(list(settings)), "0.3")
        assert verifier.usage.requests == 1
        kept = pickle.dumps(verifier) + repr((verifier.config, verifier.backend.identity)).encode()
        assert b"secret" not in kept + b"".join(file.read_bytes() for file in tmp_path.iterdir())
    wrong = "-".join(["wrong", "secret"])
    with pytest.raises(VerifierError, match="Check the URL, the key") as caught:
        client(server, api_key=wrong).score("t", "0.3")
    assert wrong not in "".join(traceback.format_exception(caught.value)) + caplog.text
    with pytest.raises(ValueError, match="no key, user or query"):
        Verifier("judge", base_url=f"{server.url}?key=secret")


def test_cost_is_estimated_counted_and_capped(serve):
    server, candidates = serve(), [str(n / 10) for n in range(4)]
    verifier = client(server, prices=(2, 10), schedule="ring")
    guess = verifier.estimate(lambda dry: dry.rank("t", candidates))
    assert (guess.requests, server.headers) == (8, [])
    verifier.rank("t", candidates)
    used = verifier.usage
    assert (used.requests, used.prompt_tokens, used.computed_tokens, used.generated_tokens) == (8, 800, 320, 8)
    assert used.cost == pytest.approx(1680e-6)
    assert used.cost < guess.cost < 3 * used.cost

    capped = client(server, prices=(1, 1), max_cost=1e-3)
    with pytest.raises(VerifierError, match="spending cap"):
        VerifierReward(capped)(prompts=["p"] * 4, completions=candidates, answer=["1"] * 4)
    assert 0 < capped.usage.cost <= 1e-3


@pytest.mark.parametrize("api", ["vllm", "gemini"])
def test_closing_ends_the_threads_and_connections_of_the_model_and_the_analyst(serve, tmp_path, api):
    reader, analyst = serve(api), serve(api)
    before = set(threading.enumerate())
    with client(reader, analyst=analyst.model, analyst_url=analyst.url, cache=tmp_path / "cache") as verifier:
        verifier.score("t", "0.3")
        started = set(threading.enumerate()) - before  # The mock has a thread for each open connection.
        assert sum(thread.name.startswith("verifier-request") for thread in started) == 2 < len(started)
    wait_until(lambda: not any(thread.is_alive() for thread in started))
    verifier.close()
    with pytest.raises(VerifierError, match="is closed"):
        verifier.score("t", "0.4")


@pytest.mark.parametrize("api", ["vllm", "gemini"])
def test_closing_ends_a_batch_that_waits_for_a_hung_server(serve, api):
    server = serve(api)
    server.fault = lambda n: "hang"
    verifier = client(server, concurrency=2, timeout=30, retries=0)
    with ThreadPoolExecutor(1) as pool:
        batch = pool.submit(verifier.score_many, [(task, "0.3") for task in "abcd"])
        wait_until(lambda: server.busy == 2)
        verifier.close()
        assert ["is closed" in str(result) for result in batch.result(timeout=5)] == [True] * 4


EXIT_MID_BATCH = """
import sys, threading
from verifier_rl import Verifier

verifier = Verifier(sys.argv[1], base_url=sys.argv[2])
threading.Thread(target=verifier.score_many, args=([(task, "0.3") for task in "ab"],), daemon=True).start()
sys.stdin.read()
"""


@pytest.mark.parametrize("api", ["vllm", "gemini"])
def test_a_process_exits_while_its_requests_hang(serve, api):
    server = serve(api)
    server.fault = lambda n: "hang"
    with subprocess.Popen(
        [sys.executable, "-c", EXIT_MID_BATCH, server.model, server.url], stdin=subprocess.PIPE
    ) as child:
        try:
            wait_until(lambda: server.busy == 2)
            child.stdin.close()
            assert child.wait(timeout=5) == 0
        finally:
            child.kill()


@pytest.mark.parametrize("words", [[" I", " cannot", " grade"], [" A", " very", " poor"], [" Tough"]])
def test_a_sentence_after_the_tag_is_no_grade(words):
    with pytest.raises(ValueError, match="no grade"):
        after_tags([("<score>", []), *((word, [(" A", -0.5)]) for word in words)], ["score"])


def test_vllms_rust_front_end_is_vllm_and_one_that_ignores_the_letters_is_refused(serve):
    server = serve("vllm-frontend-rs")
    assert client(server).backend.identity["api"] == "vllm"
    server.top = {"A": 0.5, "The": 0.2, "So": 0.1}
    with pytest.raises(VerifierError, match="ignores logprob_token_ids"):
        client(server).score("t", "0.3")


def test_an_analyst_gets_the_extra_body_and_its_empty_analysis_is_unknown(serve):
    analyst = serve("openai")
    analyst.fault = lambda n: (200, {"choices": [{"message": {"content": ""}, "finish_reason": "length"}]})
    with pytest.raises(VerifierError, match="analysis_tokens"):
        client(serve(), analyst="judge", analyst_url=analyst.url, extra_body='{"effort": "low"}').score("t", "0.3")
    assert analyst.bodies[0]["effort"] == "low"


def test_an_api_with_other_limits_works_or_names_the_fix(serve):
    server = serve("openai")
    server.fault = lambda n: (400, {"error": {"message": "Use 'max_completion_tokens'"}}) if n == 1 else None
    assert client(server).score("t", "0.3") == pytest.approx(0.3)
    assert "max_tokens" not in server.bodies[1]
    server.fault = lambda n: (400, {"error": {"message": "top_logprobs must be less than or equal to 5"}})
    with pytest.raises(VerifierError, match="Ask for fewer"):
        client(server).score("t", "0.3")


def test_the_scores_of_a_server_with_other_weights_are_refused_and_not_cached(serve, tmp_path):
    verifier = client(server := serve(), cache=tmp_path / "cache")
    verifier.score("t", "0.3")
    server.root, server.top = "other weights", {"A": 1.0}
    with pytest.raises(VerifierError, match="now serves other weights"):
        verifier.score("t", "0.4")
    server.root, server.top = "weights", None
    assert verifier.score("t", "0.4") == pytest.approx(0.4)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("api", ["vllm", "gemini"])
def test_a_used_verifier_works_after_a_fork(serve, api):
    verifier = client(serve(api))
    verifier.score("t", "0.3")
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(verifier.score, ("t", "0.4")).get(60) == pytest.approx(0.4)


def test_a_hung_server_is_given_up_long_before_the_retries_end(serve, monkeypatch):
    monkeypatch.setattr(backend, "_BACKOFF_SECONDS", 0)
    server = serve()
    server.fault = lambda n: "hang"
    with client(server, timeout=0.3) as verifier, pytest.raises(VerifierError, match="has not answered"):
        verifier.rank("t", ["0.1", "0.2", "0.3"])


def test_requests_that_time_out_count_against_the_cap(serve):
    server = serve()
    server.fault = lambda n: "slow"
    price = client(server, prices=(1, 1)).estimate(lambda dry: dry.score("t", "0.3")).cost
    with pytest.raises(VerifierError, match="spending cap"):
        client(server, prices=(1, 1), max_cost=2.5 * price, timeout=0.2).score("t", "0.3")
    assert len(server.bodies) == 2


def test_a_key_with_an_invisible_character_is_named_and_not_shown(serve):
    with pytest.raises(VerifierError, match="invisible") as caught:
        client(serve(), api_key="top\u200bsecret")
    assert "secret" not in repr(caught.value)


@pytest.mark.parametrize(
    ("api", "root", "tokens", "error"),
    [
        ("vllm", "HuggingFaceTB/SmolVLM2-256M", 1200, "--mm-processor-kwargs"),
        ("vllm", "HuggingFaceTB/SmolVLM2-256M", 230, None),
        ("vllm", "Qwen/Qwen3-VL-8B", 4096, None),
        ("library", "qwen3", 4096, "OLLAMA_CONTEXT_LENGTH"),
        ("library", "qwen3", 2050, "OLLAMA_CONTEXT_LENGTH"),
        ("library", "qwen3", 4100, None),
        ("openai", "gpt", 4096, None),
    ],
)
def test_a_prompt_that_the_server_tiled_or_cut_gives_no_score(serve, api, root, tokens, error):
    server = serve("vllm" if api == "vllm" else "openai")
    server.owner, server.root, chat = api, root, server.chat
    server.chat = lambda body: (200, chat(body)[1] | {"usage": {"prompt_tokens": tokens}})
    with pytest.raises(VerifierError, match=error) if error else nullcontext():
        assert client(server).progress("t", [np.zeros((256, 256, 3), np.uint8)]) == pytest.approx([0.25])
