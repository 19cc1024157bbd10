"""The score's position under every chat template that TRL ships."""

from importlib.resources import files
from types import SimpleNamespace

import numpy as np
import pytest

from verifier_rl.rewards.backends.local.tokens import PromptTokens
from verifier_rl.rewards.scoring.prompts import Query

from support import tiny

TEMPLATES = {x.name: x for x in files("trl").joinpath("chat_templates").iterdir() if x.name.endswith(".jinja")}
QUERY = Query("score", ("Add.",), (("5",),), "Grade it.", "Right?", 20)


@pytest.mark.parametrize("name", sorted(TEMPLATES))
def test_the_prompt_is_what_a_server_renders_and_ends_outside_the_thinking(name):
    words = tiny.tokenizer()
    words.chat_template, words.bos_token = TEMPLATES[name].read_text(encoding="utf-8"), "<|im_start|>"
    in_blocks = any(family in name for family in ("idefics", "llava", "smolvlm"))
    tokens = PromptTokens(SimpleNamespace(tokenizer=words) if in_blocks else words, None)
    pieces = [*tokens.evidence(QUERY), *tokens.question(QUERY), *tokens.replies(QUERY)[0]]
    ours = words.decode(np.concatenate([piece.ids for piece in pieces]))
    texts = {"user": "".join([*QUERY.evidence(), QUERY.question()]), "assistant": "<score>"}
    turns = [{"role": role, "content": [{"type": "text", "text": x}] if in_blocks else x} for role, x in texts.items()]
    assert ours == words.apply_chat_template(turns, continue_final_message=True, enable_thinking=False, tokenize=False)
    assert ours.rfind("<think>") <= ours.rfind("</think>")
