"""Read the prompts and completions that TRL passes, in all their shapes."""

import json
from collections.abc import Iterator
from typing import Any

import PIL.Image

from verifier_rl.rewards.scoring.evidence import Frame

type Chat = str | list[dict[str, Any]]
"""A prompt or a completion: text, or chat messages."""
type Picture = Frame | PIL.Image.Image
type Task = str | list[str | Picture]
"""A prompt as the verifier is shown it."""


def read_prompt(prompt: Chat, images: Picture | list[Picture] | tuple[Picture, ...] | None = None) -> Task:
    """Text, or a list of text and images. `images` is the prompt's own column, which fills empty image blocks."""
    spare: list[Picture] = []
    if images is not None:
        spare += images if isinstance(images, list | tuple) else [images]
    parts: list[str | Picture] = []
    messages = _messages(prompt, "user")
    for message in messages:
        if len(messages) > 1:
            parts.append(f"{message['role']}:")
        for block in _blocks(message):
            if block["type"] == "image":
                parts.append(block["image"] if block.get("image") is not None else spare.pop(0))
            elif block["type"] == "text":
                parts.append(block["text"])
    if all(isinstance(part, str) for part in parts):
        text = text_of(parts)
        return [*spare, text] if spare else text
    return parts


def read_completion(completion: Chat, thinking_open: bool) -> tuple[str, str]:
    """All that the verifier is shown, and the last assistant turn, in which the answer is sought.

    `thinking_open` says that the prompt ended inside <think>, so that text with no </think> is all thinking.
    """
    turns, final = [], ""
    for message in _messages(completion, "assistant"):
        text = "\n".join(block["text"] for block in _blocks(message) if block["type"] == "text")
        if message["role"] != "assistant":
            turns.append(f"{message['role']}: {text}")
            continue
        if thinking := message.get("reasoning_content") or message.get("thinking"):
            text = f"<think>{thinking}</think>{text}"
        elif thinking_open and "<think>" not in text and not {"reasoning_content", "thinking"} & message.keys():
            text = f"<think>{text}"
        calls = [
            f"tool call: {json.dumps(call, ensure_ascii=False, default=str)}"
            for call in message.get("tool_calls") or ()
        ]
        turns.append("\n".join([text, *calls]))
        final = text
    return "\n".join(turns), final


def text_of(task: Task) -> str:
    """The task's text, without its images."""
    return task if isinstance(task, str) else "\n".join(part for part in task if isinstance(part, str))


def _messages(value: object, role: str) -> list[dict[str, Any]]:
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    if not isinstance(value, list) or not all(isinstance(message, dict) and "role" in message for message in value):
        raise TypeError(f"A prompt or completion must be text or a list of chat messages, not {value!r:.80}")
    return value


def _blocks(message: dict[str, Any]) -> Iterator[dict[str, Any]]:
    content = message.get("content") or ""
    yield from content if isinstance(content, list) else [{"type": "text", "text": str(content)}]
