"""The proxy's recent rounds, as the page shows them."""

import json
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from verifier_rl.experiments.serve.judge import opening
from verifier_rl.experiments.serve.protocols import Reply, Turn
from verifier_rl.rewards.scoring.evidence import digest
from verifier_rl.rewards.scoring.ranking import Ranking
from verifier_rl.rewards.storage import replacing

FORMAT_VERSION = 1
_MOST_ROUNDS = 500
_LONGEST_TEXT = 4000


@dataclass
class Round:
    """One request of an agent, and how its reply was chosen."""

    conversation: str
    turns: list[Turn]
    replies: list[Reply | str]
    """Each draw, or why it failed."""
    winner: int = 0
    ranking: Ranking | None = None
    """Of the `distinct` replies. None if there was only one, or the verifier failed."""
    unranked: str | None = None
    seconds: float = 0.0
    verifier_cost: float = 0.0

    def distinct(self) -> list[int]:
        """The first draw of each reply."""
        said = {tuple(x.turns): index for index, x in reversed(list(enumerate(self.replies))) if isinstance(x, Reply)}
        return sorted(said.values())

    def usage(self) -> dict[str, int]:
        """The tokens of all the draws."""
        replies = [reply for reply in self.replies if isinstance(reply, Reply)]
        return {name: sum(getattr(reply, name) for reply in replies) for name in ("input_tokens", "output_tokens")}

    def headers(self) -> dict[str, str]:
        """What the client is told beside the winner's own bytes."""
        return {
            "x-verifier-ranked": "false" if self.unranked else "true",
            "x-verifier-candidates": str(len(self.replies)),
            "x-verifier-usage": json.dumps(self.usage()),
        }


def conversation_id(turns: Sequence[Turn]) -> str:
    """A conversation is known by what the user first said."""
    said = tuple(text.encode(errors="replace").decode() for role, text in turns[: opening(turns)] if role == "user")
    return f"{digest(said):032x}"[:12]


class History:
    """The last 500 rounds, with each text cut at 4,000 characters. It holds no header, and so no key."""

    def __init__(self, file: Path | None) -> None:
        self._file, self._appended = file, 0
        self._rounds: deque[dict[str, Any]] = deque(maxlen=_MOST_ROUNDS)
        if file is not None:
            self._rounds.extend(_read(file) if file.exists() else ())
            self._rewrite(file)

    def add(self, played: Round, prices: tuple[float, float]) -> None:
        """Keep one round."""
        usage, distinct, ranking = played.usage(), played.distinct(), played.ranking
        scores = dict(zip(distinct, ranking.scores, strict=True)) if ranking else {}
        matches = [[distinct[a], distinct[b], x, y] for a, b, x, y in ranking.matches] if ranking else []
        grades = [match[2 + slot] for match in matches for slot in (0, 1) if match[slot] == played.winner]
        start = played.turns[: opening(played.turns)]
        entry = {
            "format_version": FORMAT_VERSION,
            "number": self._rounds[-1]["number"] + 1 if self._rounds else 1,
            "time": time.time(),
            "conversation": played.conversation,
            "title": next((text for role, text in reversed(start) if role == "user"), "")[:200]
            .encode(errors="replace")
            .decode(),
            "asked": _text(played.turns[-1:]),
            "candidates": [_candidate(played.replies, index, scores) for index in range(len(played.replies))],
            "winner": played.winner,
            "unranked": played.unranked,
            "matches": matches,
            "grade": sum(grades) / len(grades) if grades else None,
            **usage,
            "cost": (usage["input_tokens"] * prices[0] + usage["output_tokens"] * prices[1]) / 1e6
            + played.verifier_cost,
            "seconds": played.seconds,
        }
        self._rounds.append(entry)
        if self._file is not None:
            with suppress(OSError):  # A full disk must not cost the agent its reply.
                self._append(self._file, entry)

    def after(self, number: int) -> list[dict[str, Any]]:
        """The rounds since that one."""
        return [entry for entry in self._rounds if entry["number"] > number]

    def _append(self, file: Path, entry: dict[str, Any]) -> None:
        self._appended += 1
        if self._appended % _MOST_ROUNDS == 0:
            self._rewrite(file)
        else:
            with file.open("a", encoding="utf-8") as lines:
                lines.write(json.dumps(entry) + "\n")

    def _rewrite(self, file: Path) -> None:
        with replacing(file) as partial:
            partial.touch(0o600)
            partial.write_text("".join(json.dumps(entry) + "\n" for entry in self._rounds), encoding="utf-8")


def _read(file: Path) -> list[dict[str, Any]]:
    """A last line that a kill cut short is dropped. Any other file is refused, and left as it is."""
    *lines, last = file.read_text(encoding="utf-8", errors="replace").split("\n")
    with suppress(ValueError, TypeError, KeyError):
        entries = [json.loads(line) for line in lines]
        if all(entry["format_version"] == FORMAT_VERSION and entry["candidates"] for entry in entries) and (
            entries or not last
        ):
            return entries
    raise ValueError(f"{file} is not a history of format version {FORMAT_VERSION}. Choose another file.")


def _candidate(replies: list[Reply | str], index: int, scores: dict[int, float]) -> dict[str, object]:
    if isinstance(reply := replies[index], str):
        return {"error": reply}
    first = next(n for n, other in enumerate(replies) if isinstance(other, Reply) and other.turns == reply.turns)
    return {"text": _text(reply.turns), "score": scores.get(index)} if first == index else {"same_as": first}


def _text(turns: Sequence[Turn]) -> str:
    joined = "\n".join(text if role in ("user", "assistant") else f"[{role}] {text}" for role, text in turns)
    return joined[:_LONGEST_TEXT].encode(errors="replace").decode()
