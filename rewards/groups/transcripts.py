"""Read the prompts and completions that trainers pass, in all their shapes."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import PIL.Image

from verifier_rl.rewards.scoring.conversation import Message, is_conversation, shown, text_in, turn
from verifier_rl.rewards.scoring.evidence import Frame

type Chat = str | list[dict[str, Any]]
"""A prompt or a completion: text, or chat messages."""
type Picture = Frame | PIL.Image.Image
type Task = str | list[str | Picture]
"""A prompt as the verifier is shown it."""


class Transcript(NamedTuple):
    """A completion, read three ways."""

    shown: str
    """All that the verifier is shown."""
    final: str
    """The last assistant turn, in which the answer is sought."""
    written: str
    """What the policy wrote, without what tools replied."""


def read_prompt(
    prompt: Chat, images: Picture | list[Picture] | tuple[Picture, ...] | None = None, tools: object = None
) -> Task:
    """Text, or a list of text and images. `images` is the prompt's own column, which fills empty image blocks."""
    spare: list[Picture] = []
    if images is not None:
        spare += images if isinstance(images, list | tuple) else [images]
    parts = shown(_messages(prompt, "user"), "user", spare)
    if tools:
        listing = tools if isinstance(tools, str) else json.dumps(tools, ensure_ascii=False, default=str)
        parts = [*turn("available tools", [listing]), *parts]
    if all(isinstance(part, str) for part in parts):
        text = text_of(parts)
        return [*spare, text] if spare else text
    return parts


def read_completion(completion: Chat, thinking_open: bool) -> Transcript:
    """`thinking_open` says that the prompt ended inside <think>, so that text with no </think> is all thinking."""
    messages, written = [], []
    for message in _messages(completion, "assistant"):
        if message["role"] == "assistant":
            text = text_in(message)
            if thinking_open and "<think>" not in text and not {"reasoning_content", "thinking"} & message.keys():
                text = f"<think>{text}"
            message = {"role": "assistant", "content": text, "tool_calls": message.get("tool_calls")}
            written.append(text)
        messages.append(message)
    return Transcript(text_of(shown(messages, "assistant")), written[-1] if written else "", "\n".join(written))


def text_of(task: Task) -> str:
    """The task's text, without its images."""
    return task if isinstance(task, str) else "\n".join(part for part in task if isinstance(part, str))


def _messages(value: object, role: str) -> Sequence[Message]:
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    if not is_conversation(value):
        raise TypeError(f"A prompt or completion must be text or a list of chat messages, not {value!r:.80}")
    return value
