"""Rank an agent's candidate replies, with its conversation as the task."""

import threading
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Sequence

from verifier_rl.experiments.serve.batching import Passing, on_backend
from verifier_rl.experiments.serve.protocols import Turn
from verifier_rl.rewards.backends.base import Backend, Memory, Sampling
from verifier_rl.rewards.errors import VerifierError
from verifier_rl.rewards.scoring.conversation import shown
from verifier_rl.rewards.scoring.evidence import Floats, as_content
from verifier_rl.rewards.scoring.prompts import Query
from verifier_rl.rewards.scoring.ranking import Ranking
from verifier_rl.rewards.scoring.scorer import Case, Scorer
from verifier_rl.rewards.verifier import Verifier

_LONGEST_TURNS = (8000, 2000, 500, 120)
"""In characters: each is tried when the one before leaves no room."""
_LONGEST_TASK = 200_000
_DROPPED_AT_ONCE = 16
_REMEMBERED = 4
"""Conversations whose keys and values a model in this process keeps."""


class Judge:
    """Ranks for many conversations, and computes of each only the turns that are new."""

    def __init__(self, verifier: Verifier) -> None:
        self.verifier = verifier
        self._memories: OrderedDict[str, Memory] = OrderedDict()
        self._lock = threading.Lock()

    def rank(
        self, conversation: str, turns: Sequence[Turn], candidates: Sequence[Sequence[Turn]], cancelled: threading.Event
    ) -> Ranking:
        """Raises `VerifierError` if the verifier fails, or once `cancelled` is set."""
        with self._lock:  # Taken out while it is in use, so that two requests of one conversation do not share it.
            memory = self._memories.pop(conversation, None) or Memory()
        verifier = on_backend(self.verifier, _Remembering(self.verifier.backend, memory, cancelled))
        scorer = Scorer(verifier.backend, verifier.config, verifier.rubric)

        def fits(task: str, reply: str) -> bool:
            asked, rival = (as_content(text, "task", 1) for text in (task, reply))
            return len(task) <= _LONGEST_TASK and scorer.fits([Case("compare", asked, (rival, rival))])[0]

        try:
            # A reply is never cut, since a tool call may be wrong anywhere.
            replies = [_shown(each, None, "assistant") for each in candidates]
            longest = max(replies, key=len)
            ranking = verifier.rank(cut_to_fit(turns, lambda task: fits(task, longest)), replies)
        finally:
            with self._lock:
                self._memories[conversation] = memory
                while len(self._memories) > _REMEMBERED:
                    self._memories.popitem(last=False)
        if ranking.too_long:
            raise VerifierError("A reply is too long for the verifier's context")
        return ranking


def opening(turns: Sequence[Turn]) -> int:
    """How many turns set a conversation's task: the tools, the instructions, and the user's first message."""
    setting = ("available tools", "system", "developer", "user")
    return next((index for index, (role, _) in enumerate(turns) if role not in setting), len(turns))


def cut_to_fit(turns: Sequence[Turn], fits: Callable[[str], bool]) -> str:
    """The opening and the latest turns. The oldest others go 16 at a time, so that the start seldom changes."""
    start = opening(turns)
    spare = max(0, len(turns) - start - 1)
    drops = [*range(0, spare, _DROPPED_AT_ONCE), spare]

    def text(drop: int, longest: int) -> str:
        gap = [("note", f"{drop} turns are left out")] if drop else []
        return _shown([*turns[:start], *gap, *turns[start + drop :]], longest, "user")

    for longest in _LONGEST_TURNS:
        if fits(whole := text(0, longest)):
            return whole
        if (index := bisect_left(drops, True, 1, key=lambda drop: fits(text(drop, longest)))) < len(drops):
            return text(drops[index], longest)
    raise VerifierError("The replies leave the conversation no room in the verifier's context")


def _shown(turns: Sequence[Turn], longest: int | None, speaker: str) -> str:
    """One plain turn by the usual `speaker` has no tags, as a verifier was fitted on it."""

    def clipped(text: str) -> str:
        return (
            text if longest is None or len(text) <= longest else f"{text[: longest // 2]} […] {text[-longest // 2 :]}"
        )

    return "\n".join(shown([{"role": role, "content": clipped(text)} for role, text in turns], speaker))


class _Remembering(Passing):
    def __init__(self, backend: Backend, memory: Memory, cancelled: threading.Event) -> None:
        super().__init__(backend)
        self._memory, self._cancelled = memory, cancelled

    def read(self, queries: Sequence[Query], memory: Memory | None = None) -> list[Floats | VerifierError]:
        self._stop_if_cancelled()
        return self.backend.read(queries, self._memory)

    def write(
        self, queries: Sequence[Query], sampling: Sampling, memory: Memory | None = None
    ) -> list[str | VerifierError]:
        self._stop_if_cancelled()
        return self.backend.write(queries, sampling, self._memory)

    def _stop_if_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise VerifierError("The client has gone")
