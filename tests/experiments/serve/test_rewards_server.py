"""The server's scores and rewards, and whom it turns away."""

import base64
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import PIL.Image
import pytest

from verifier_rl import Verifier, VerifierError, VerifierReward, group_reward
from verifier_rl.configs.serve import ServeConfig
from verifier_rl.experiments.serve import batching, create_app, samples
from verifier_rl.rewards.backends.local.backend import LocalBackend

from support import tiny
from support.fakes import FirstNumberBackend, NumberBackend
from support.serving import serving
from support.waiting import wait_until


@pytest.fixture(scope="module")
def served():
    verifier = Verifier(LocalBackend(*tiny.build("qwen3_vl")), min_mass=0)
    with serving(verifier) as url, httpx.Client(base_url=url, timeout=60) as client:
        yield verifier, client, url


def test_each_route_gives_what_the_python_call_does(served):
    verifier, client, _ = served
    image = PIL.Image.new("RGB", (64, 64), "red")
    image.save(data := io.BytesIO(), "PNG")
    picture, texts = {"image": base64.b64encode(data.getvalue()).decode()}, [r"\boxed{1}", r"so \boxed{2}", "no"]
    chat = [{"role": "user", "content": [{"type": "image", **picture}, {"type": "text", "text": "t"}]}]

    def post(path, **body):
        return client.post(path, json=body).raise_for_status().json()

    assert post("/score", task=chat, candidate="c") == {"score": verifier.score([image, "t"], "c")}
    assert post("/rank", task="t", candidates=texts)["scores"] == verifier.rank("t", texts).scores
    assert post("/progress", task="t", steps=[picture, "s"]) == {"progress": verifier.progress("t", [image, "s"])}
    assert (
        post("/group_reward", task="t", completions=texts, gold=1)["rewards"]
        == group_reward("t", texts, verifier, 1).rewards
    )
    assert 'verifier_requests_total{route="/rank",status="200"} 1' in client.get("/metrics").text
    assert {"/rank", "/get_reward", "/health"} <= client.get("/openapi.json").json()["paths"].keys()


def test_a_verifier_on_the_url_gives_the_same_scores(served):
    local, _, url = served
    frames = np.random.default_rng(0).integers(0, 256, (3, 64, 64, 3), dtype=np.uint8)
    remote = Verifier(url, min_mass=0)
    assert remote.backend.identity == local.backend.identity
    assert remote.progress("t", frames) == local.progress("t", frames)
    batch = {"prompts": ["p"] * 2, "completions": ["a", "bb"], "answer": ["1"] * 2}
    assert VerifierReward(remote)(**batch) == VerifierReward(local)(**batch)
    one, other = (each.with_settings(analysis=True, analysis_tokens=3).score("t", "c") for each in (remote, local))
    assert one == other
    with pytest.raises(VerifierError, match="context holds"):
        remote.score("t", "x" * 5000)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"task": "t"}, "candidates: Field required"),
        ({"task": "t", "candidates": []}, "candidates is empty"),
        ({"task": "t", "candidates": ["a"], "rubrik": "x"}, "rubrik"),
        ({"task": {"image": "http://127.0.0.1:9/a.png"}, "candidates": ["a"]}, "in base64"),
        ({"task": [{"role": "user", "content": [{"type": "image_url"}]}], "candidates": ["a"]}, "image_url block"),
    ],
)
def test_a_malformed_request_is_named(served, body, cause):
    reply = served[1].post("/rank", json=body)
    assert (reply.status_code, cause in reply.json()["error"]["message"]) == (422, True)


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "evil.example"},
        {"Origin": "https://evil.example"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
def test_a_web_page_can_neither_call_nor_read_it(served, headers):
    assert [served[1].request(*x, headers=headers).status_code for x in (("GET", "/rounds"), ("POST", "/rank"))] == [
        403,
        403,
    ]


def test_a_body_that_is_not_declared_as_json_is_named(served):
    assert "Content-Type" in served[1].post("/rank", content="{}").text


def test_another_address_needs_a_token_which_every_route_but_health_asks_for(monkeypatch):
    verifier = Verifier(NumberBackend())
    with pytest.raises(ValueError, match="needs a token"):
        create_app(verifier, ServeConfig(host="0.0.0.0"))
    monkeypatch.setenv("MY_TOKEN", "secret")
    with serving(verifier, token_variable="MY_TOKEN") as url:
        assert [httpx.get(url + path).status_code for path in ("/health", "/", "/metrics", "/rounds")] == [
            200,
            401,
            401,
            401,
        ]
        assert httpx.get(url, auth=("", "secret")).status_code == 200
        assert Verifier(url, api_key="secret").score("t", "0.3") == pytest.approx(0.3)
        with pytest.raises(VerifierError, match="Check the URL and the token"):
            Verifier(url, api_key="wrong").score("t", "0.3")


def test_waiting_requests_share_a_batch_a_bad_one_fails_alone_and_too_many_or_too_large_are_refused(monkeypatch):
    class Held(NumberBackend):
        def read(self, queries, memory=None):
            sizes.append(len(queries))
            released.wait(60)
            return super().read(queries)

    sizes, released, batchers, make = [], threading.Event(), [], batching._Batching
    monkeypatch.setattr(batching, "_Batching", lambda backend: batchers.append(make(backend)) or batchers[0])
    with serving(Verifier(Held(), criteria=1), max_requests=4, max_megabytes=1) as url, ThreadPoolExecutor(4) as pool:

        def score(text):
            return httpx.post(f"{url}/score", json={"task": "t", "candidate": text}, timeout=60)

        replies = [pool.submit(score, "0.1")]
        wait_until(lambda: sizes)
        replies += [pool.submit(score, text) for text in ("0.2", "no number", "down")]
        wait_until(lambda: len(batchers[0]._waiting) == 3)
        assert score("0.3").status_code == 429
        released.set()
        assert ([reply.result().status_code for reply in replies], sizes[:2]) == ([200, 200, 422, 503], [1, 3])
        assert score("0" * 2**20).status_code == 413
        assert httpx.post(f"{url}/score", content=iter([b"0" * 2**19] * 3)).status_code == 413


def test_samples_that_come_one_by_one_get_their_groups_rewards(monkeypatch):
    verifier, texts = Verifier(FirstNumberBackend()), [r"0.2 \boxed{1}", r"0.9 \boxed{2}", r"0.5 \boxed{2}"]
    with serving(verifier) as url, ThreadPoolExecutor(3) as pool:

        def ask(*some, query="?group_size=3"):
            body = {
                "query": [f"<s>Q:{x}<|im_end|>" for x in some],
                "prompts": ["Q:"] * len(some),
                "labels": ["1"] * len(some),
            }
            return httpx.post(f"{url}/get_reward{query}", json=body, timeout=60).json()

        want = group_reward("Q:", texts, verifier, "1").rewards
        assert [reply["rewards"] for reply in pool.map(ask, texts)] == pytest.approx(want)
        assert ask(*texts, query="")["rewards"] == pytest.approx(want)
        assert "group_size=N" in ask(texts[0], query="")["error"]["message"]
        monkeypatch.setattr(samples, "_WAIT_SECONDS", 0.01)
        assert ask(texts[0])["rewards"] == 1
