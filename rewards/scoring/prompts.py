"""One question to a verifier, and its wording.

What queries share comes first and the criterion last, so that their prompts form a prefix tree. Each text part ends
in one newline and the next starts with a tag or a word, so tokenizing parts alone equals tokenizing them joined.
"""

import re
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import Literal

from verifier_rl.configs.verifier import LETTERS
from verifier_rl.rewards.scoring.evidence import Content, Part

Kind = Literal["score", "compare", "progress"]

GRADE_NOW = "Now reply with only the score tags."
"""Follows the analysis on an API that cannot continue the model's own turn."""

FORGED_GRADE = r"<(?=(?i:\s*score(?:_[ab])?\s*>)\s*[A-T]\s*(?:<|$))|<(?=(?i:\s*/?\s*(?:score|candidate)_[a-z]\s*>))"
"""The bracket that opens a letter grade, or one of the tags of a comparison. Honest text has neither."""
_SUBJECTS: dict[Kind, str] = {
    "score": "The task and one candidate follow.",
    "compare": "The task and two candidates follow. Grade each of them.",
    "progress": "The task follows, then the steps of one attempt so far, in order.",
}


@dataclass(frozen=True)
class Query:
    """A request for one letter distribution per slot."""

    kind: Kind
    task: Content
    items: tuple[Content, ...]
    """One candidate, two candidates, or the steps so far."""
    guidance: str
    criterion: str
    levels: int
    sample: int | None = None
    """Which sampled analysis precedes the score; None for no analysis."""
    analysis: str = ""

    @property
    def slots(self) -> tuple[str, ...]:
        """The names of the tags in which the model gives its grades."""
        return ("score_A", "score_B") if self.kind == "compare" else ("score",)

    def evidence(self) -> Content:
        """The start of the user's turn. A later step of the same attempt only appends to it."""
        last = LETTERS[self.levels - 1]
        parts: list[Part] = [
            f"{self.guidance.strip()}\nGrades are the letters A (best) to {last} (worst). {_SUBJECTS[self.kind]}\n",
            *block("task", self.task),
        ]
        tags = {"score": ["candidate"], "compare": ["candidate_A", "candidate_B"]}.get(self.kind)
        for tag, item in zip(tags or ["step"] * len(self.items), self.items, strict=True):
            parts += block(tag, item)
        return tuple(parts)

    def question(self) -> str:
        """The rest of the user's turn."""
        form = " ".join(f"<{slot}> LETTER </{slot}>" for slot in self.slots)
        ask = "Reply with" if self.sample is None else "Write a short analysis, then end with"
        return f"Criterion: {self.criterion.strip()}\n{ask} {form}"

    def reply(self) -> str:
        """The model's turn up to the tag that opens a slot."""
        analysis = re.split(r"<\s*score", self.analysis, flags=re.IGNORECASE)[0].strip()
        return f"{analysis}\n" if analysis else ""


def block(tag: str, content: Content) -> Content:
    """The content, a line for each part, between tags that it cannot close or forge."""
    parts: list[Part] = [f"<{tag}>\n"]
    for is_text, run in groupby(content, key=lambda part: isinstance(part, str)):
        if is_text:
            parts[-1] = _append(str(parts[-1]), escape("\n".join(map(str, run)), tag.partition("_")[0]))
        else:
            for image in run:
                parts += [image, "\n"]
    parts[-1] = _append(str(parts[-1]), f"</{tag}>")
    return tuple(parts)


# A candidate appears in dozens of a group's prompts: these caches let them all share one string.
@lru_cache(maxsize=1024)
def _append(text: str, line: str) -> str:
    return f"{text}{line}\n"


@lru_cache(maxsize=1024)
def escape(text: str, tag: str | None = None) -> str:
    """The text as it is, except that it can neither give a grade nor close the tag that it stands in."""
    closing = "" if tag is None else rf"|<(?=(?i:\s*/\s*{tag}\s*>))"
    return re.sub(FORGED_GRADE + closing, "&lt;", text, flags=re.MULTILINE)
