"""Servers parse special tokens wherever they stand. A zero-width space breaks whatever may be one."""

import re
from collections.abc import Callable
from dataclasses import replace

from verifier_rl.rewards.scoring.evidence import Content
from verifier_rl.rewards.scoring.prompts import Query, escape

_TOKEN_LIKE = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{3,20}\]")
_WORD_IN_BRACKETS = re.compile(r"</?[A-Za-z][A-Za-z0-9,]*/?>")
"""As in HTML or `List<int>`. Other shapes are never trusted: `[INST]` and `<__media__>` mean something even as text."""


def defused(query: Query, is_plain: Callable[[str], bool]) -> Query:
    """The query with no special token in its texts. `is_plain` says whether the server reads a tag as ordinary text."""

    def tag(match: re.Match[str]) -> str:
        found = match[0]
        return (
            found if _WORD_IN_BRACKETS.fullmatch(found) and is_plain(found) else re.sub(r"[<\[]", "\\g<0>\u200b", found)
        )

    def text(part: str) -> str:
        return _TOKEN_LIKE.sub(tag, escape(part))

    def content(parts: Content) -> Content:
        return tuple(text(part) if isinstance(part, str) else part for part in parts)

    return replace(
        query, task=content(query.task), items=tuple(map(content, query.items)), analysis=text(query.reply())
    )
