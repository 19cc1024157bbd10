"""The rule-based parts of a completion's reward: whether it is right, and whether it is well formed."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from verifier_rl.configs.group_reward import GroupRewardConfig
from verifier_rl.rewards.answers.checking import check_answers, readable
from verifier_rl.rewards.answers.latex import after_thinking, gold_answer, last_box
from verifier_rl.rewards.groups.transcripts import Task, read_completion, read_prompt

GOLD_COLUMNS = ("answer", "solution", "ground_truth", "final_answer", "gold")

type Correctness = Callable[..., float | None] | Callable[..., Sequence[float | None]]
"""Either `f(response, gold)`, like `check_answer`, or a TRL reward function. None means unknown."""


class Generation(Protocol):
    """What only the trainer knows about how its completions were sampled."""

    def stopped(self, ids: Sequence[int] | None) -> bool:
        """Whether the completion ended by itself, not at the length limit."""

    def chat_opens_thinking(self) -> bool:
        """Whether the chat template ends inside <think>."""


@dataclass(frozen=True)
class Completion:
    """One completion, with its task and what the rules say of it."""

    task: Task
    shown: str
    """The completion as the verifier sees it."""
    length: int
    correct: float
    """NaN where it is unknown."""
    well_formed: bool
    dispute: tuple[str, str] | None = None
    """The gold and the given answer, where the rules cannot compare them."""
    gold_unreadable: bool = False


def check_completions(
    context: Generation, config: GroupRewardConfig, correctness: Correctness | None, keywords: dict[str, Any]
) -> list[Completion]:
    """Applies the rules to one rank's completions. With no gold and no `correctness`, all tie and are well formed."""
    prompts, completions = keywords["prompts"], keywords["completions"]
    count = len(completions)
    _column(keywords, "prompts", count)
    chat_thinks = not all(isinstance(prompt, str) for prompt in prompts) and context.chat_opens_thinking()
    opened = [prompt.rstrip().endswith("<think>") if isinstance(prompt, str) else chat_thinks for prompt in prompts]
    transcripts = list(map(read_completion, completions, opened, strict=True))
    shown = [text for text, _ in transcripts]
    finals = [final for _, final in transcripts]
    ids = keywords.get("completion_ids") or [None] * count
    images = keywords.get("images") or keywords.get("image") or [None] * count
    tasks = list(map(read_prompt, prompts, images, strict=True))
    if config.reference is not None:
        tasks = list(map(_with_reference, tasks, _column(keywords, config.reference, count), strict=True))

    name = config.gold or next((key for column in GOLD_COLUMNS for key in keywords if key.lower() == column), None)
    golds = _column(keywords, name, count) if name else [None] * count
    by_rules = name is not None and correctness is None
    if correctness is not None:
        verdicts = _ask_user(correctness, finals, golds, keywords)
    elif by_rules:
        verdicts = check_answers(finals, golds)
    else:
        warnings.warn(
            f"None of the columns {', '.join(GOLD_COLUMNS)} is there, so the reward is the verifier's preference "
            'alone. If another column holds the gold answer, name it: VerifierReward(..., gold="column")',
            stacklevel=1,
        )
        return [
            Completion(tasks[n], shown[n], len(ids[n] or shown[n]), correct=0.0, well_formed=True) for n in range(count)
        ]

    checked = []
    for task, text, final, tokens, gold, verdict in zip(tasks, shown, finals, ids, golds, verdicts, strict=True):
        given, expected = last_box(after_thinking(final)), gold_answer(gold)
        unreadable = by_rules and not readable(gold)
        correct, dispute = np.nan, None
        if verdict is not None:
            correct = float(verdict)
        elif unreadable and expected and given:
            dispute = (expected, given)
        elif unreadable and expected:  # A missing answer is wrong, whatever the gold means.
            correct = 0.0
        well_formed = context.stopped(tokens) and (given is not None or not by_rules)
        checked.append(Completion(task, text, len(tokens or text), correct, well_formed, dispute, unreadable))
    return checked


def _column(keywords: dict[str, Any], name: str, count: int) -> Sequence[Any]:
    if name not in keywords:
        raise ValueError(f"The data set has no column {name!r}. The reward was given: {', '.join(keywords)}")
    values: Sequence[Any] = keywords[name]
    if isinstance(values, str) or len(values) != count:
        raise ValueError(f"{name} must be a list with one entry for each of the {count} completions")
    return values


def _with_reference(task: Task, reference: object) -> Task:
    if not reference:
        return task
    note = f"Reference solution, which the candidates did not see:\n{reference}"
    return f"{task}\n\n{note}" if isinstance(task, str) else [*task, note]


def _ask_user(
    correctness: Callable[..., Any], finals: Sequence[str], golds: Sequence[object], keywords: dict[str, Any]
) -> Sequence[float | None]:
    """It is either a TRL reward function, or like `check_answer`."""
    if "completions" in inspect.signature(correctness).parameters:
        return list(correctness(**keywords))
    return list(map(correctness, finals, golds, strict=True))
