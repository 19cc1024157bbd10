"""What the server adds to the verifier's own time, and what its proxy gains."""

import asyncio
import json
import multiprocessing
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import count, cycle
from statistics import fmean
from typing import Any

import aiohttp
import numpy as np
import uvicorn
from fastapi import FastAPI, Request

from verifier_rl.configs.bench import BenchConfig
from verifier_rl.configs.fit import FitConfig
from verifier_rl.configs.serve import ServeConfig
from verifier_rl.experiments.bench.overhead import Instant
from verifier_rl.experiments.bench.timing import Measurements, seconds, words
from verifier_rl.experiments.reporting.estimates import estimate
from verifier_rl.experiments.serve import create_app
from verifier_rl.rewards.data.read_solutions import read_solutions
from verifier_rl.rewards.verifier import Verifier

_CLIENTS, _AGENTS, _TURNS = 8, 50, 10
_UPSTREAM_SECONDS = 1.0
_FITTED_PROBLEMS, _TESTED_PROBLEMS = 300, 200


def serve(config: BenchConfig) -> Measurements:
    """Eight clients that each score four texts in turn through `Verifier(URL)`, beside all 32 in one batch."""
    rng = np.random.default_rng(0)
    pairs = [(words(30, rng), words(n, rng)) for n in rng.integers(20, 100, 4 * _CLIENTS)]
    load = partial(Verifier, config.text_model, dtype=config.dtype, min_mass=0, criteria=1)
    with _running(partial(_server, load, ServeConfig())) as url, ThreadPoolExecutor(_CLIENTS) as pool:
        verifiers = load(), Verifier(url, min_mass=0, criteria=1)
        for verifier in verifiers:
            verifier.score("warm", "up")
        scores: list[Any] = [None, None]

        def alone() -> None:
            scores[0] = verifiers[0].score_many(pairs)

        def together() -> None:
            scores[1] = list(pool.map(lambda pair: verifiers[1].score(*pair), pairs))

        baseline, ours = np.min([[seconds(alone), seconds(together)] for _ in range(2)], axis=0)
    return {"ratio": baseline / ours, "seconds": ours, "largest_difference": np.abs(np.subtract(*scores)).max()}


def proxy(config: BenchConfig) -> Measurements:
    """50 agents, each on a conversation of 40 kB, with a mock that answers in a second and an instant stand-in model.

    The time that is ours is a request's, less that second. It includes the tournament's own and the mock's.
    """
    with _running(partial(_upstream, None)) as upstream:
        stand_in: Any = Instant()
        with _running(partial(_server, partial(Verifier, stand_in), ServeConfig(upstream=upstream))) as url:
            through, direct = (asyncio.run(_agents(address)) for address in (url, upstream))
    added = 1000 * (np.array(through) - np.median(direct))
    return {"median_ms": float(np.median(added)), "ms_at_95_percent": float(np.quantile(added, 0.95))}


def best_of(config: BenchConfig) -> Measurements:
    """Recorded solutions, replayed through the proxy. Its verifier is fitted on other problems of the file."""
    from verifier_rl.trainers.fit import fit_verifier

    if config.solutions is None:
        raise ValueError("Name a file with four labelled solutions for each problem: --solutions")
    problems = read_solutions(config.solutions, labelled=True)
    fitted, tested = problems[:_FITTED_PROBLEMS], problems[_FITTED_PROBLEMS:][:_TESTED_PROBLEMS]
    replies = {problem.task: [solution.text for solution in problem.solutions] for problem in tested}
    with tempfile.TemporaryDirectory() as folder, _running(partial(_upstream, replies)) as upstream:
        fit_verifier(fitted, config.text_model, folder, FitConfig(dtype=config.dtype))
        with _running(
            partial(_server, partial(Verifier, folder, dtype=config.dtype), ServeConfig(upstream=upstream))
        ) as url:
            chosen = asyncio.run(_answers(url, list(replies)))
    right = [{x.text: bool(x.correct) for x in problem.solutions} for problem in tested]
    once = [float(np.mean([bool(x.correct) for x in problem.solutions])) for problem in tested]
    best = [float(labels[text]) for labels, text in zip(right, chosen, strict=True)]
    low, high = estimate(np.subtract(best, once).tolist())["ci95"] or (None, None)
    oracle = [float(any(labels.values())) for labels in right]
    return {
        "pass_at_1": fmean(once),
        "best_of_4": fmean(best),
        "oracle": fmean(oracle),
        "gain_from": low,
        "gain_to": high,
    }


async def _ask(session: aiohttp.ClientSession, url: str, messages: list[dict[str, str]]) -> str:
    async with session.post(f"{url}/v1/chat/completions", json={"messages": messages}, raise_for_status=True) as reply:
        if reply.headers.get("x-verifier-ranked") == "false":
            raise RuntimeError("The proxy did not rank a reply")
        return str((await reply.json())["choices"][0]["message"]["content"])


async def _answers(url: str, tasks: list[str]) -> list[str]:
    async with aiohttp.ClientSession() as session:
        return [await _ask(session, url, [{"role": "user", "content": task}]) for task in tasks]


async def _agents(url: str) -> list[float]:
    async def agent(number: int) -> list[float]:
        rng, times = np.random.default_rng(number), []
        messages = [{"role": ("user", "assistant")[n % 2], "content": words(250, rng)} for n in range(41)]
        await asyncio.sleep(_UPSTREAM_SECONDS * number / _AGENTS)
        for _ in range(_TURNS):
            began = time.perf_counter()
            reply = await _ask(session, url, messages)
            times.append(time.perf_counter() - began)
            messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": "go on"}]
        return times[1:]

    async with aiohttp.ClientSession() as session:
        await _ask(session, url, [{"role": "user", "content": "Have you started?"}])
        return [each for times in await asyncio.gather(*map(agent, range(_AGENTS))) for each in times]


def _server(load: Callable[[], Verifier], config: ServeConfig) -> FastAPI:
    return create_app(load(), config)


def _upstream(replies: dict[str, list[str]] | None) -> FastAPI:
    """A mock that gives each task's recorded replies in turn, or with none, a new text after a second."""
    app, numbers, turns = FastAPI(), count(), {task: cycle(texts) for task, texts in (replies or {}).items()}

    @app.post("/v1/chat/completions")
    async def answer(request: Request) -> dict[str, object]:
        if replies is None:
            await asyncio.sleep(_UPSTREAM_SECONDS)
        text = (
            next(turns[json.loads(await request.body())["messages"][0]["content"]])
            if replies
            else f"reply {next(numbers)}"
        )
        return {"choices": [{"message": {"role": "assistant", "content": text}}]}

    return app


@contextmanager
def _running(make: Callable[[], FastAPI]) -> Iterator[str]:
    """The app in a process of its own. Requests wait on its socket until it has loaded."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        process = multiprocessing.get_context("spawn").Process(target=_listen, args=(make, listener))
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()
            process.join()


def _listen(make: Callable[[], FastAPI], listener: socket.socket) -> None:
    uvicorn.Server(uvicorn.Config(make(), log_level="warning")).run([listener])
