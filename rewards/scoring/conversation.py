"""Chat messages as a verifier is shown them: each turn between tags that no text in it can forge."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeIs

type Message = Mapping[str, Any]

_TURN_TAG = re.compile(r"<(?=\s*(?:/\s*turn\s*>|turn\s+role\b))", re.IGNORECASE)


def is_conversation(value: object) -> TypeIs[Sequence[Message]]:
    """Whether it is a list of chat messages."""
    return (
        isinstance(value, list | tuple) and bool(value) and all(isinstance(x, Mapping) and "role" in x for x in value)
    )


def shown(messages: Sequence[Message], speaker: str, images: list[Any] | None = None) -> list[Any]:
    """Text and images. One plain message by the usual `speaker` needs no tags. `images` fill empty image blocks."""
    plain = len(messages) == 1 and messages[0]["role"] == speaker and not messages[0].get("tool_calls")
    parts: list[Any] = []
    for message in messages:
        content = [_as_part(block, images) for block in _blocks(message)]
        parts += content if plain else turn(message["role"], content)
        for call in message.get("tool_calls") or ():
            parts += turn("tool call", [json.dumps(call, ensure_ascii=False, default=str)])
    return [_TURN_TAG.sub("&lt;", part) if plain and isinstance(part, str) else part for part in parts]


def turn(role: object, content: Sequence[Any]) -> list[Any]:
    """The content between its tags."""
    inside = [_TURN_TAG.sub("&lt;", part) if isinstance(part, str) else part for part in content]
    return [f'<turn role="{re.sub(r"[^\w ]", "", str(role))}">', *inside, "</turn>"]


def text_in(message: Message) -> str:
    """What one message says, with its thinking, and without its images and tool calls."""
    return "\n".join(block["text"] for block in _blocks(message) if block["type"] == "text")


def _blocks(message: Message) -> Iterator[Mapping[str, Any]]:
    content = message.get("content") or ""
    blocks = content if isinstance(content, list) else [{"type": "text", "text": str(content)}]
    if thinking := message.get("reasoning_content") or message.get("thinking"):
        yield {"type": "text", "text": f"<think>{thinking}</think>"}
    yield from blocks


def _as_part(block: Mapping[str, Any], images: list[Any] | None) -> Any:
    if block["type"] == "text":
        return block["text"]
    if block["type"] not in ("image", "image_url", "video", "audio"):
        return json.dumps(block, ensure_ascii=False, default=str)
    if block["type"] == "image" and not isinstance(image := block.get("image"), str | None):
        return image
    if block["type"] == "image" and images:
        return images.pop(0)
    raise ValueError(
        f'A verifier cannot be shown this {block["type"]} block. Pass {{"type": "image", "image": PIL_IMAGE}}.'
    )
