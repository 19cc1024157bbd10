"""Draw several replies to an agent's request, and return the best one as it came."""

import asyncio
import json
import logging
import threading
import time
from collections import OrderedDict
from collections.abc import AsyncIterator

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from verifier_rl.configs.serve import ServeConfig
from verifier_rl.experiments.serve.errors import error_reply
from verifier_rl.experiments.serve.history import History, Round, conversation_id
from verifier_rl.experiments.serve.judge import Judge
from verifier_rl.experiments.serve.protocols import Json, Reply, Turn, read_reply, request_turns
from verifier_rl.experiments.serve.upstream import Answer, Upstream
from verifier_rl.rewards.background import DaemonExecutor

_log = logging.getLogger(__name__)
_KEEP_ALIVE_SECONDS = 5.0
_STORED_RESPONSES = 256


class Proxy:
    """The three protocols' routes, each passed to an upstream that speaks the same."""

    def __init__(self, config: ServeConfig, judge: Judge, history: History) -> None:
        self._config, self._judge, self._history = config, judge, history
        self._upstream = Upstream(config)
        self._threads = DaemonExecutor(config.max_requests, "verifier-ranking")
        self._stored: OrderedDict[str, list[Turn]] = OrderedDict()
        """The conversation up to each response, for a request that names only its `previous_response_id`."""

    def routes(self) -> APIRouter:
        """What a client that has changed only its base URL calls."""
        routes = APIRouter()
        for path in ("/v1/chat/completions", "/v1/responses", "/v1/messages"):
            routes.add_api_route(path, self.best_of, methods=["POST"])
        routes.add_api_route("/v1/messages/count_tokens", self.pass_on, methods=["POST"])
        routes.add_api_route("/v1/models", self.pass_on, methods=["GET"])
        return routes

    async def close(self) -> None:
        """Close the connections to the upstream."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        await self._upstream.close()

    async def pass_on(self, request: Request) -> Response:
        """The upstream's own reply."""
        answer = await self._upstream.send(request, await request.body())
        return Response(answer.data, answer.status, answer.headers)

    async def best_of(self, request: Request) -> Response:
        """The best of several of the upstream's replies."""
        raw, began = await request.body(), asyncio.Event()
        try:
            body = json.loads(raw)
            turns = self._stored.get(body.get("previous_response_id"), []) + request_turns(body)
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            return error_reply(400, f"The body must be a JSON object in the API's form: {error}")
        work = asyncio.create_task(self._choose(request, raw, body, turns, began))
        gone, starting = asyncio.ensure_future(request.receive()), asyncio.create_task(began.wait())
        try:
            if body.get("stream"):  # The status must wait for the upstream's, but a keep-alive not for long.
                await asyncio.wait(
                    [work, gone, starting], timeout=4 * _KEEP_ALIVE_SECONDS, return_when="FIRST_COMPLETED"
                )
                if not (work.done() or gone.done()):
                    return StreamingResponse(_kept_alive(work), media_type="text/event-stream")
            await asyncio.wait([work, gone], return_when="FIRST_COMPLETED")
            if not work.done():
                work.cancel()
                return Response(status_code=499)
        finally:
            gone.cancel()
            starting.cancel()
        answer, notes = work.result()
        return Response(answer.data, answer.status, answer.headers | notes)

    async def _choose(
        self, request: Request, raw: bytes, body: Json, turns: list[Turn], began: asyncio.Event
    ) -> tuple[Answer, dict[str, str]]:
        start = time.monotonic()
        # Further draws would each be added to a stored conversation, or are the client's own to choose among.
        once = body.get("conversation") or body.get("background") or body.get("n") not in (None, 1)
        bodies = [_reseeded(raw, body, index) for index in range(1 if once else self._config.candidates)]
        answers = await asyncio.gather(*(self._upstream.send(request, each, began.set) for each in bodies))
        played = Round(conversation_id(turns), turns, [_read(answer, bool(body.get("stream"))) for answer in answers])
        distinct = played.distinct()
        if not distinct:
            played.unranked = "No candidate could be read"
        elif len(distinct) > 1:
            await self._rank(played)
        else:
            played.winner = distinct[0]
        played.seconds = time.monotonic() - start
        self._history.add(played, self._config.upstream_prices)
        if isinstance(reply := played.replies[played.winner], Reply) and reply.id and "input" in body:
            said = [each for each in turns if each[0] not in ("available tools", "system")]
            self._stored[reply.id] = said + reply.turns
            while len(self._stored) > _STORED_RESPONSES:
                self._stored.popitem(last=False)
        return answers[played.winner], played.headers()

    async def _rank(self, played: Round) -> None:
        distinct, cancelled, usage = played.distinct(), threading.Event(), self._judge.verifier.usage
        candidates = [reply.turns for index in distinct if isinstance(reply := played.replies[index], Reply)]
        spent = usage.cost
        try:
            ranking = self._threads.submit(self._judge.rank, played.conversation, played.turns, candidates, cancelled)
            played.ranking = await asyncio.wait_for(asyncio.wrap_future(ranking), self._config.rank_seconds)
            played.winner = distinct[played.ranking.best]
        except Exception as error:  # Whatever went wrong, the agent gets a reply.
            played.winner, played.unranked = distinct[0], str(error) or "The ranking took too long"
            _log.warning("A reply is unranked: %s", played.unranked)
        finally:
            cancelled.set()
        played.verifier_cost = usage.cost - spent


def _reseeded(raw: bytes, body: Json, index: int) -> bytes:
    """The request as it came, except that each draw needs a seed of its own."""
    return (
        json.dumps(body | {"seed": body["seed"] + index}).encode() if index and type(body.get("seed")) is int else raw
    )


def _read(answer: Answer, streamed: bool) -> Reply | str:
    try:
        return read_reply(answer.data, streamed) if answer.status == 200 else f"status {answer.status}"
    except ValueError as error:
        return str(error)


async def _kept_alive(work: asyncio.Task[tuple[Answer, dict[str, str]]]) -> AsyncIterator[bytes]:
    """The headers have gone by the time there is a winner, so the notes on it are comments."""
    try:
        while not work.done():
            yield b": keep-alive\n\n"
            await asyncio.wait([work], timeout=_KEEP_ALIVE_SECONDS)
        answer, notes = work.result()
        yield "".join(f": {name}: {value}\n" for name, value in notes.items()).encode() + b"\n"
        if answer.status == 200:
            yield answer.data
        else:
            message = f"The upstream answered {answer.status}: {answer.data[:1000].decode(errors='replace')}"
            yield b"event: error\ndata: " + bytes(error_reply(answer.status, message).body) + b"\n\n"
    finally:
        work.cancel()
