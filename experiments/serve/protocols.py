"""Read the requests and replies of OpenAI's and Anthropic's APIs, for the verifier. What is sent on stays as it is."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

type Json = dict[str, Any]
type Turn = tuple[str, str]
"""A role, and what it said."""

_CALLS = ("tool_use", "server_tool_use", "function_call", "custom_tool_call", "function")
_RESULTS = ("tool_result", "function_call_output", "custom_tool_call_output")
_THINKING = ("thinking", "redacted_thinking", "reasoning")
_IDS = ("id", "call_id", "status")


@dataclass(frozen=True)
class Reply:
    """What one candidate says, and the tokens that it took."""

    turns: list[Turn]
    input_tokens: int
    output_tokens: int
    id: str | None


def request_turns(body: Json) -> list[Turn]:
    """The tools, the instructions and the conversation of a request, in any of the three protocols."""
    turns = [("available tools", json.dumps(body["tools"], ensure_ascii=False))] if body.get("tools") else []
    turns += _turns("system", body.get("system") or body.get("instructions"))
    return turns + list(_turns("user", body.get("messages", body.get("input"))))


def read_reply(data: bytes, streamed: bool) -> Reply:
    """Raises `ValueError` for a reply that is an error, or was cut off."""
    try:
        whole = _joined(data) if streamed else json.loads(data)
        if whole.get("error") or whole.get("status") == "failed":
            raise ValueError("the upstream reported an error")
        content = whole["choices"][0]["message"] if "choices" in whole else whole.get("output", whole.get("content"))
        if content is None:
            raise ValueError("the reply has no content")
        usage = whole.get("usage") or {}
        sent = ("prompt_tokens", "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
        counts = (
            sum(usage.get(name) or 0 for name in names) for names in (sent, ("completion_tokens", "output_tokens"))
        )
        return Reply(list(_turns("assistant", content)), next(counts), next(counts), whole.get("id"))
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"the reply cannot be read: {error!r}") from error


def _turns(role: str, value: object) -> Iterator[Turn]:
    """Thinking is left out, and so are ids, which differ between equal replies."""
    if isinstance(value, str) and value:
        yield role, value
    elif isinstance(value, list):
        for each in value:
            yield from _turns(role, each)
    elif isinstance(value, Mapping) and (kind := value.get("type")) not in _THINKING:
        if "role" in value:
            for part in ("content", "refusal", "tool_calls"):
                yield from _turns(str(value["role"]), value.get(part))
        elif kind in _RESULTS:
            yield from _turns("tool", value.get("content", value.get("output")))
        elif kind in _CALLS or "function" in value:
            call = value.get("function", value)
            arguments = call.get("arguments", call.get("input"))
            yield "tool call", f"{call.get('name')} {_canonical(arguments)}"
        elif isinstance(text := value.get("text", value.get("refusal")), str):
            yield from _turns(role, text)
        elif re.search("image|file|audio|document", str(kind)):
            yield role, f"[{kind}]"
        else:
            yield role, _canonical({name: each for name, each in value.items() if name not in _IDS})


def _canonical(arguments: object) -> str:
    try:
        return json.dumps(
            json.loads(arguments) if isinstance(arguments, str) else arguments, ensure_ascii=False, sort_keys=True
        )
    except ValueError:
        return str(arguments)


def _joined(stream: bytes) -> Json:
    """The reply that a stream of server-sent events adds up to."""
    lines = (line[5:].strip() for line in stream.splitlines() if line.startswith(b"data:"))
    events: list[Json] = [json.loads(line) for line in lines if line != b"[DONE]"]
    if any(event.get("error") or event.get("type") == "error" for event in events):
        raise ValueError("the upstream reported an error")
    last = events[-1]
    if last.get("type") in ("response.completed", "response.incomplete"):
        return dict(last["response"])
    if last.get("type") == "message_stop":
        return _joined_message(events)
    if any(choice.get("finish_reason") for event in events for choice in event.get("choices") or ()):
        return _joined_chat(events)
    raise ValueError("the stream ended early")


def _joined_chat(events: list[Json]) -> Json:
    deltas = [choice.get("delta") or {} for event in events for choice in event.get("choices") or ()]
    calls: dict[object, dict[str, str]] = {}
    for call in (call for delta in deltas for call in delta.get("tool_calls") or ()):
        function = calls.setdefault(call.get("index"), {"name": "", "arguments": ""})
        for name in function:
            function[name] += (call.get("function") or {}).get(name) or ""
    texts = {name: "".join(delta.get(name) or "" for delta in deltas) for name in ("content", "refusal")}
    message = {"role": "assistant", **texts, "tool_calls": [{"function": function} for function in calls.values()]}
    return {"choices": [{"message": message}], "usage": next((x["usage"] for x in events[::-1] if x.get("usage")), {})}


def _joined_message(events: list[Json]) -> Json:
    blocks: dict[int, Json] = {}
    usage: Json = {}
    for event in events:
        counts = (event.get("message") or event).get("usage") or {}
        usage |= {name: count for name, count in counts.items() if count}
        if event["type"] == "content_block_start":
            blocks[event["index"]] = event["content_block"]
        elif event["type"] == "content_block_delta":
            block = blocks[event["index"]]
            for source, target in (("text", "text"), ("partial_json", "arguments")):
                if event["delta"].get(source):
                    block[target] = block.get(target, "") + event["delta"][source]
    return {"content": list(blocks.values()), "usage": usage}
