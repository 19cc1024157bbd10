"""From queries to pieces of tokens, in the model's chat format."""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import tokenizers
from transformers import PreTrainedTokenizerBase

from verifier_rl.configs.verifier import LETTERS
from verifier_rl.rewards.backends.local.loading import Processor
from verifier_rl.rewards.backends.local.tree import Piece
from verifier_rl.rewards.backends.local.vision import FAMILIES, Vision
from verifier_rl.rewards.errors import VerifierError
from verifier_rl.rewards.scoring.evidence import Image
from verifier_rl.rewards.scoring.letters import level_of
from verifier_rl.rewards.scoring.prompts import Query

_PLACEHOLDER = "VERIFIER_RL_CONTENT"
_AFTER_TURN = re.compile(r"(?<=</turn>\n)(?=<)")
"""Each turn of a conversation is a piece, so that a longer conversation shares them."""
_REPLY = "VERIFIER_RL_REPLY"


class PromptTokens:
    """Tokenizes the parts of a query, in one model's chat format."""

    def __init__(self, processor: Processor, vision: Vision | None) -> None:
        self.tokenizer, self._vision = getattr(processor, "tokenizer", processor), vision
        spec = json.loads(self.tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        self._markup = _pieces_from(spec, "markup")
        # Without its added tokens, the tokenizer spells out any chat or image token in a user's or model's text.
        self.text = _pieces_from(spec | {"added_tokens": []}, "text")
        opening, closing = _chat_format(processor, self.tokenizer)
        # A space at the end of the template's text belongs to the next word's token.
        self._opening = opening.rstrip(" ")
        self._first_space = opening.removeprefix(self._opening)
        self._closing = closing.rstrip(" ")
        self._reply_space = closing.removeprefix(self._closing)

    def evidence(self, query: Query) -> list[Piece]:
        """The start of the prompt: the chat's opening, the guidance, the task, and the candidates or steps."""
        intro, *parts = query.evidence()
        pieces = [self._markup(self._opening)] if self._opening else []
        pieces.append(self.text(f"{self._first_space}{intro}"))
        for part in parts:
            pieces += map(self.text, _AFTER_TURN.split(part)) if isinstance(part, str) else self._image(part)
        return pieces

    def lasting(self, query: Query) -> list[Piece]:
        """What a later call will start with too: an attempt's steps so far, or else the turns of the task."""
        pieces = self.evidence(query)
        if query.kind == "progress":
            return pieces
        return pieces[: next((n for n, piece in enumerate(pieces) if piece.key == ("text", "</task>\n")), 0)]

    def question(self, query: Query) -> list[Piece]:
        """The rest of the prompt, up to the model's turn."""
        return [self.text(query.question()), self._markup(self._closing)]

    def replies(self, query: Query) -> list[list[Piece]]:
        """For each slot, the model's turn up to the score."""
        if reply := query.reply():
            return [[self.text(self._reply_space + reply), self.text(f"<{slot}>")] for slot in query.slots]
        return [[self.text(f"{self._reply_space}<{slot}>")] for slot in query.slots]

    def letters(self) -> dict[int, int]:
        """The level of every token that spells a letter."""
        ids = [index for token, index in self.tokenizer.get_vocab().items() if len(token) <= 2 and token[-1] in LETTERS]
        levels = {
            index: level for index in sorted(ids) if (level := level_of(self.tokenizer.decode(index))) is not None
        }
        if missing := [letter for level, letter in enumerate(LETTERS) if level not in levels.values()]:
            raise VerifierError(f"The tokenizer has no token for the letters {', '.join(missing)}")
        return levels

    def _image(self, image: Image) -> list[Piece]:
        if (vision := self._vision) is None:
            raise ValueError(f"This model cannot be shown images. Those of these types can: {', '.join(FAMILIES)}")
        return [self._markup(vision.opening), vision.piece(image), self._markup(vision.closing)]


def _pieces_from(spec: dict[str, Any], kind: str) -> Callable[[str], Piece]:
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec))

    @lru_cache(maxsize=4096)
    def piece(text: str) -> Piece:
        return Piece((kind, text), np.array(tokenizer.encode(text, add_special_tokens=False).ids, np.int64))

    return piece


def _chat_format(processor: Processor, tokenizer: PreTrainedTokenizerBase) -> tuple[str, str]:
    """The template's text before the user's message, and from there to the reply, with thinking off.

    It is rendered with a reply in place, as servers render one that they are to continue. A generation prompt may end
    elsewhere: inside an open <think>, or before the name of a channel.
    """
    template = getattr(processor, "chat_template", None) or tokenizer.chat_template
    if not template:
        return tokenizer.bos_token or "", "\n"

    def render(content: Callable[[str], object]) -> str:
        turns = [{"role": "user", "content": content(_PLACEHOLDER)}, {"role": "assistant", "content": content(_REPLY)}]
        chosen = template if isinstance(template, str) else None
        return str(tokenizer.apply_chat_template(turns, chat_template=chosen, enable_thinking=False, tokenize=False))

    text = render(str if processor is tokenizer else lambda part: [{"type": "text", "text": part}])
    opening, _, rest = text.partition(_PLACEHOLDER)
    closing, reply, _ = rest.partition(_REPLY)
    if not reply or closing.rfind("<think>") > closing.rfind("</think>"):
        raise VerifierError("The model's chat template has no place for a reply outside its thinking")
    return opening, closing
