"""Real servers on loopback: ours, and a mock upstream that speaks the three protocols."""

import asyncio
import json
import socket
import threading
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI, Request, Response

from verifier_rl.configs.serve import ServeConfig
from verifier_rl.experiments.serve import create_app

from support.waiting import wait_until


@contextmanager
def running(app):
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        wait_until(lambda: server.started)
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


def serving(verifier, **settings):
    return running(create_app(verifier, ServeConfig(**settings)))


class MockUpstream:
    """Its n-th reply says `script[n]`, and calls a tool with it. A number is a status, and None never answers."""

    def __init__(self, script):
        self.script, self.requests, self.sent, self.hanging = script, [], {}, 0
        self.app = FastAPI()
        self.app.add_api_route("/v1/{path:path}", self.answer, methods=["GET", "POST"])

    async def answer(self, path: str, request: Request):
        if path in ("models", "messages/count_tokens"):
            return {"data": [{"id": "agent"}], "input_tokens": 7}
        body = await request.json()
        text = self.script[len(self.requests) % len(self.script)]
        self.requests.append((dict(request.headers), body))
        if text is None:
            self.hanging += 1
            await request.receive()
            self.hanging -= 1
            return Response()
        await asyncio.sleep(0.01)
        if isinstance(text, int):
            return Response('{"error": {"message": "slow down"}}', text, {"retry-after": "7"}, "application/json")
        whole, events = {"chat/completions": chat, "responses": response, "messages": message}[path](
            text, len(self.requests)
        )
        if body.get("stream"):
            data = "".join(f"event: {x.get('type')}\n" * ("type" in x) + f"data: {json.dumps(x)}\n\n" for x in events)
        else:
            data = json.dumps(whole | {"unknown_field": [1]}, indent=3)
        self.sent.setdefault(text, data.encode())
        return Response(data, media_type="text/event-stream" if body.get("stream") else "application/json")


def chat(text, number):
    call = {
        "id": f"call{number}",
        "type": "function",
        "function": {"name": "run", "arguments": json.dumps({"x": text})},
    }
    usage = {"prompt_tokens": 10, "completion_tokens": 2, "total_tokens": 12}
    said = {"role": "assistant", "content": text, "tool_calls": [call]}
    deltas = [{"role": "assistant", "content": text[:1]}, {"content": text[1:]}, {"tool_calls": [call | {"index": 0}]}]
    events = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    events.append({"choices": [{"index": 0, "delta": {}, "finish_reason": "tool_calls"}], "usage": usage})
    return {
        "id": f"c{number}",
        "choices": [{"index": 0, "message": said, "finish_reason": "tool_calls"}],
        "usage": usage,
    }, events


def response(text, number):
    said = {
        "type": "message",
        "id": f"m{number}",
        "role": "assistant",
        "content": [{"type": "output_text", "text": text}],
    }
    whole = {
        "id": f"r-{text}",
        "status": "completed",
        "output": [said],
        "usage": {"input_tokens": 10, "output_tokens": 2},
    }
    return whole, [
        {"type": "response.output_text.delta", "delta": text},
        {"type": "response.completed", "response": whole},
    ]


def message(text, number):
    thinking = {"type": "thinking", "thinking": f"hm {number}", "signature": f"signed {text}"}
    start = {"id": f"m{number}", "type": "message", "role": "assistant", "content": [], "usage": {"input_tokens": 10}}
    events = [
        {"type": "message_start", "message": start},
        {"type": "content_block_start", "index": 0, "content_block": thinking},
        {"type": "content_block_start", "index": 1, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 1, "delta": {"type": "text_delta", "text": text}},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 2}},
        {"type": "message_stop"},
    ]
    whole = {"content": [thinking, {"type": "text", "text": text}], "usage": {"input_tokens": 10, "output_tokens": 2}}
    return start | whole, events
