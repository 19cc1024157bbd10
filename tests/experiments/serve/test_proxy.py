"""The best-of-N proxy, through the official clients, in front of a mock upstream."""

import shutil
import threading
from contextlib import contextmanager

import anthropic
import httpx
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from verifier_rl import Verifier
from verifier_rl.experiments.serve import proxy
from verifier_rl.experiments.serve.judge import Judge, cut_to_fit
from verifier_rl.rewards.backends.local.backend import LocalBackend

from support import tiny
from support.fakes import FirstNumberBackend
from support.serving import MockUpstream, running, serving
from support.waiting import wait_until

ASKED = [{"role": "user", "content": "Fix the test."}]
BODIES = {"chat/completions": {"messages": ASKED}, "responses": {"input": ASKED}, "messages": {"messages": ASKED}}


@contextmanager
def proxying(script, backend=None, **settings):
    upstream, backend = MockUpstream(script), backend or FirstNumberBackend()
    with running(upstream.app) as address, serving(Verifier(backend), upstream=f"{address}/v1", **settings) as url:
        yield url, upstream, backend


def ask(url, path="chat/completions", headers=None, timeout=60, **more):
    return httpx.post(f"{url}/v1/{path}", json=BODIES[path] | more, headers=headers, timeout=timeout)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_the_winner_comes_back_byte_for_byte_and_duplicates_and_failures_are_dropped(path, stream):
    with proxying(["0.2", "0.9", 500, "0.2"]) as (url, upstream, backend):
        reply = ask(url, path, stream=stream, tools=[{"name": "offered"}])
    assert reply.content.endswith(upstream.sent["0.9"])
    assert all(line[:1] in b":" for line in reply.content.removesuffix(upstream.sent["0.9"]).splitlines())
    assert '{"input_tokens": 30, "output_tokens": 6}' in reply.headers.get("x-verifier-usage", reply.text)
    [task], candidates = {x.task[0] for x in backend.batches[0]}, {x.items[0] for x in backend.batches[0]}
    assert ("offered" in task, "Fix the test." in task, len(candidates)) == (True, True, 2)


def test_the_official_clients_need_only_another_base_url():
    with proxying(["0.2", "0.9", "0.5", "0.1"]) as (url, upstream, backend):
        with openai.OpenAI(base_url=f"{url}/v1", api_key="theirs") as client:
            chat = client.chat.completions.create(model="agent", messages=ASKED, seed=5)
            assert (chat.choices[0].message.tool_calls[0].function.arguments, chat.usage.prompt_tokens) == (
                '{"x": "0.9"}',
                10,
            )
            assert sorted(body["seed"] for _, body in upstream.requests) == [5, 6, 7, 8]
            chunks = client.chat.completions.create(model="agent", messages=ASKED, stream=True)
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "0.9"
            first = client.responses.create(model="agent", input="Begin.")
            client.responses.create(model="agent", input="Go on.", previous_response_id=first.id)
            assert (first.output_text, "Begin." in [x for batch in backend.batches for x in batch][-1].task[0]) == (
                "0.9",
                True,
            )
            assert [model.id for model in client.models.list()] == ["agent"]
        with anthropic.Anthropic(base_url=url, api_key="theirs") as client:
            with client.messages.stream(model="agent", messages=ASKED, max_tokens=9) as stream:
                thinking, text = stream.get_final_message().content
            assert (thinking.signature, text.text) == ("signed 0.9", "0.9")
            assert client.messages.count_tokens(model="agent", messages=ASKED).input_tokens == 7
        assert {headers["authorization"] for headers, _ in upstream.requests} == {"Bearer theirs"}
        httpx.post(f"{url}/v1/messages", json={"messages": ASKED}, headers={"x-api-key": "theirs"}).raise_for_status()
        assert upstream.requests[-1][0]["x-api-key"] == "theirs"
        assert "theirs" not in httpx.get(f"{url}/rounds").text + httpx.get(f"{url}/metrics").text


@pytest.mark.parametrize("stream", [False, True])
def test_an_upstreams_error_keeps_its_status(stream):
    with proxying([429]) as (url, *_):
        reply = ask(url, stream=stream)
    assert (reply.status_code, reply.headers["retry-after"], reply.json()["error"]["message"]) == (
        429,
        "7",
        "slow down",
    )


def test_a_verifier_that_fails_or_hangs_costs_only_the_ranking_and_a_stream_is_kept_alive(monkeypatch):
    class Hung(FirstNumberBackend):
        def read(self, queries, memory=None):
            released.wait(60)
            return super().read(queries)

    released = threading.Event()
    monkeypatch.setattr(proxy, "_KEEP_ALIVE_SECONDS", 0.1)
    with proxying(["0.2", "down"]) as (url, *_):
        reply = ask(url)
    assert (reply.status_code, reply.headers["x-verifier-ranked"]) == (200, "false")
    with proxying(["0.2", "0.9"], Hung(), rank_seconds=1) as (url, *_):
        text = ask(url, stream=True).text
        released.set()
    assert (text.count(": keep-alive") > 2, ": x-verifier-ranked: false" in text, "finish_reason" in text) == (
        True,
    ) * 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_goes_cancels_its_draws(stream, monkeypatch):
    monkeypatch.setattr(proxy, "_KEEP_ALIVE_SECONDS", 0.05)
    with proxying([None]) as (url, upstream, _):
        with httpx.Client() as client:
            if stream:
                with client.stream("POST", f"{url}/v1/messages", json={"messages": ASKED, "stream": True}):
                    wait_until(lambda: upstream.hanging == 4)
            else:
                with pytest.raises(httpx.ReadTimeout):
                    ask(url, timeout=2)
        wait_until(lambda: len(upstream.requests) == 4 and not upstream.hanging)


def test_the_token_stays_here_and_the_upstreams_key_goes_there(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "ours")
    monkeypatch.setenv("MY_KEY", "theirs")
    with proxying(["0.2"], token_variable="MY_TOKEN", upstream_key_variable="MY_KEY") as (url, upstream, _):
        assert ask(url, headers={"Authorization": "Bearer ours"}, conversation="stored").status_code == 200
    [(headers, _)] = upstream.requests
    assert (headers["authorization"], "ours" in str(headers)) == ("Bearer theirs", False)


def test_history_is_kept_in_a_named_file_and_another_file_is_refused(tmp_path):
    for count in (1, 2):
        with proxying(["0.2", "0.9"], history=tmp_path / "history", upstream_prices=(1e6, 0)) as (url, *_):
            ask(url)
            rounds = httpx.get(f"{url}/rounds").json()
        assert [(x["number"], x["cost"], x["grade"]) for x in rounds][-1] == (count, 40, pytest.approx(0.9))
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(ValueError, match="not a history"), proxying([], history=tmp_path / "notes"):
        pass
    assert (tmp_path / "notes").read_text() == "mine"


def test_each_turn_of_a_long_conversation_costs_only_its_new_tokens_and_scores_the_same():
    verifier, going = Verifier(LocalBackend(*tiny.build("qwen3")), min_mass=0, criteria=1), threading.Event()
    judge, turns, costs = Judge(verifier), [("user", "Begin.")], []
    candidates = [[("assistant", "yes")], [("assistant", "no")]]
    for number in range(6):
        before = verifier.usage.computed_tokens
        ranking = judge.rank("one", turns, candidates, going)
        costs.append(verifier.usage.computed_tokens - before)
        turns = [*turns, ("assistant", f"step {number}"), ("tool", "x" * 100)]
    assert len(set(costs[2:])) == 1
    assert ranking.scores == pytest.approx(
        Judge(verifier).rank("other", turns[:-2], candidates, going).scores, abs=1e-5
    )


@given(st.integers(0, 70), st.integers(200, 3000))
def test_a_history_that_is_cut_fits_and_keeps_its_opening_and_its_last_turn(count, room):
    turns = [("user", "OPENING"), *(("tool", f"result {n}") for n in range(count)), ("tool", "LAST")]
    task = cut_to_fit(turns, lambda text: len(text) <= room)
    assert (len(task) <= room, "OPENING" in task, "LAST" in task) == (True,) * 3


@pytest.mark.browser
@pytest.mark.parametrize("width", [1366, 375])
def test_the_page_shows_turns_as_they_come_and_keeps_text_as_text(width):
    from playwright.sync_api import expect, sync_playwright

    markup = '0.9 <img src=x onerror="document.title = 1"> ' + "long" * 60
    with proxying(["0.2", markup, 500, "0.2"]) as (url, *_), sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        page, fetched = browser.new_page(viewport={"width": width, "height": 700}), []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(url)
        expect(page.get_by_role("status")).to_contain_text("No turns yet", timeout=30_000)
        for count in (1, 2):
            ask(url)
            expect(page.locator("section")).to_have_count(count, timeout=30_000)
        expect(page.locator(".winner").first).to_contain_text(markup)
        page.get_by_text("Tournament").first.click()
        expect(page.locator("td").first).to_be_visible()
        assert (page.locator("img").count(), page.locator("circle").count(), page.title()) == (0, 2, "verifier-rl")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert all(each.startswith(url) for each in fetched)
        browser.close()
