"""Keys, cost, threads and connections of the served and hosted back ends, against a loopback mock."""

import asyncio
import logging
import multiprocessing
import pickle
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

from verifier_rl import Verifier, VerifierError, VerifierReward

from support.mock_server import client
from support.waiting import wait_until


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


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("api", ["vllm", "gemini"])
def test_a_used_verifier_works_after_a_fork(serve, api):
    verifier = client(serve(api))
    verifier.score("t", "0.3")
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(verifier.score, ("t", "0.4")).get(60) == pytest.approx(0.4)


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
