"""Servers parse special tokens wherever they stand. A zero-width space breaks whatever may be one."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

from verifier_rl.rewards.scoring.evidence import Content
from verifier_rl.rewards.scoring.prompts import Query, escape

_TOKEN_LIKE = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{3,20}\]")
_WORD_IN_BRACKETS = re.compile(r"</?[A-Za-z][A-Za-z0-9,]*/?>")
"""As in HTML or `List<int>`. Other shapes are never trusted: `[INST]` and `<__media__>` mean something even as text."""


class Defuser:
    """Breaks the special tokens in a query. `is_plain` says whether the server reads a tag as ordinary text."""

    def __init__(self, is_plain: Callable[[str], bool]) -> None:
        self._is_plain = lru_cache(maxsize=4096)(is_plain)
        self._text = lru_cache(maxsize=1024)(self._defused_text)  # A candidate is in dozens of a group's queries.

    def __call__(self, query: Query) -> Query:
        """The query with no special token in its texts."""
        items = tuple(map(self._content, query.items))
        return replace(query, task=self._content(query.task), items=items, analysis=self._text(query.reply()))

    def _content(self, parts: Content) -> Content:
        return tuple(self._text(part) if isinstance(part, str) else part for part in parts)

    def _defused_text(self, text: str) -> str:
        return _TOKEN_LIKE.sub(self._tag, escape(text))

    def _tag(self, match: re.Match[str]) -> str:
        if _WORD_IN_BRACKETS.fullmatch(match[0]) and self._is_plain(match[0]):
            return match[0]
        return re.sub(r"[<\[]", "\\g<0>\u200b", match[0])
