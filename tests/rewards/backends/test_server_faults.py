"""A served or hosted model that fails, hangs or changes never gives a made-up score. The server is a loopback mock."""

import os
import random
import threading
from contextlib import nullcontext

import numpy as np
import pytest

from verifier_rl import Verifier, VerifierError
from verifier_rl.rewards.backends.remote import backend

from support.mock_server import client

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


def test_the_scores_of_a_server_with_other_weights_are_refused_and_not_cached(serve, tmp_path):
    verifier = client(server := serve(), cache=tmp_path / "cache")
    verifier.score("t", "0.3")
    server.root, server.top = "other weights", {"A": 1.0}
    with pytest.raises(VerifierError, match="now serves other weights"):
        verifier.score("t", "0.4")
    server.root, server.top = "weights", None
    assert verifier.score("t", "0.4") == pytest.approx(0.4)


def test_a_hung_server_is_given_up_long_before_the_retries_end(serve, monkeypatch):
    monkeypatch.setattr(backend, "_BACKOFF_SECONDS", 0)
    server = serve()
    server.fault = lambda n: "hang"
    with client(server, timeout=0.3) as verifier, pytest.raises(VerifierError, match="has not answered"):
        verifier.rank("t", ["0.1", "0.2", "0.3"])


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
