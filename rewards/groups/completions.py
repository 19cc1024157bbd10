"""The rule-based parts of a completion's reward: whether it is right, and whether it is well formed."""

import asyncio
import inspect
import warnings
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from numbers import Integral
from string import ascii_uppercase
from typing import Any

import numpy as np

from verifier_rl.configs.group_reward import GroupRewardConfig
from verifier_rl.rewards.answers.checking import check_answers, readable
from verifier_rl.rewards.answers.extraction import final_answer, gold_answers
from verifier_rl.rewards.groups.preference import tampers
from verifier_rl.rewards.groups.transcripts import Chat, Task, read_completion, read_prompt, text_of

GOLD_COLUMNS = ("answer", "solution", "ground_truth", "final_answer", "gold")

type Correctness = Callable[..., float | Sequence[float | None] | Awaitable[Any] | None]
"""Either `f(response, gold)`, like `check_answer`, or a TRL reward function. It may be async. None means unknown."""


class Generation:
    """What only a trainer knows about how its completions were sampled. This one knows nothing."""

    def stopped(self, ids: Sequence[int] | None) -> bool:
        """Whether the completion ended by itself, not at the length limit."""
        return True

    def chat_opens_thinking(self) -> bool:
        """Whether the chat template ends inside <think>."""
        return False

    def with_think_tags(self, completion: Chat, ids: Sequence[int] | None) -> Chat:
        """The completion with any think tags that decoding dropped."""
        return completion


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
    has_gold: bool = False
    """Whether its task has a gold answer that can be checked."""
    is_graded: bool = False
    """Whether anything grades it. If not, `correct` is 0 and says nothing."""
    tampers: bool = False
    answered: bool | None = None
    """Whether the rules found an answer in it. None if it was cut off, or none was sought."""


def check_completions(
    context: Generation, config: GroupRewardConfig, correctness: Correctness | None, keywords: dict[str, Any]
) -> list[Completion]:
    """Applies the rules to some completions. With no gold and no `correctness`, all are equally correct."""
    count = len(keywords["completions"])
    prompts, ids = _column(keywords, "prompts", count), keywords.get("completion_ids") or [None] * count
    chat_thinks = not all(isinstance(prompt, str) for prompt in prompts) and context.chat_opens_thinking()
    opened = [prompt.rstrip().endswith("<think>") if isinstance(prompt, str) else chat_thinks for prompt in prompts]
    completions = map(context.with_think_tags, keywords["completions"], ids, strict=True)
    transcripts = list(map(read_completion, completions, opened, strict=True))
    finals = [transcript.final for transcript in transcripts]
    images = keywords.get("images") or keywords.get("image") or [None] * count
    tasks = list(map(read_prompt, prompts, images, keywords.get("tools") or [None] * count, strict=True))
    if config.reference is not None:
        tasks = list(map(_with_reference, tasks, _column(keywords, config.reference, count), strict=True))

    golds = _golds(config, keywords, count, needed=correctness is None)
    by_rules, verdicts = golds is not None and correctness is None, None
    if correctness is not None:
        verdicts = _ask_user(correctness, finals, golds or [None] * count, keywords)
    elif golds is not None:
        choices = keywords.get("choices") or keywords.get("options") or [None] * count
        golds = list(map(_with_choices, golds, choices, strict=True))
        verdicts = check_answers(finals, golds)

    checked = []
    for index, (task, transcript, tokens) in enumerate(zip(tasks, transcripts, ids, strict=True)):
        gold, verdict = golds and golds[index], 0.0 if verdicts is None else verdicts[index]
        given, expected = final_answer(transcript.final), " or ".join(gold_answers(gold))
        unreadable = by_rules and verdict is None and not readable(gold)
        correct, dispute = np.nan if verdict is None else float(verdict), None
        if unreadable and expected and given:
            dispute = (expected, given)
        elif unreadable and expected:  # A missing answer is wrong, whatever the gold means.
            correct = 0.0
        # Where no answer can be right, a box would be paid for whatever it holds.
        needs_answer, stopped = by_rules and (config.settle_unknown or not unreadable), context.stopped(tokens)
        completion = Completion(
            task,
            transcript.shown,
            len(tokens or transcript.shown),
            correct,
            well_formed=stopped and (given is not None or not needs_answer),
            dispute=dispute,
            gold_unreadable=unreadable,
            has_gold=golds is not None and not unreadable,
            is_graded=verdicts is not None,
            tampers=tampers(transcript.written, text_of(task)),
            answered=given is not None if needs_answer and (stopped or given) else None,
        )
        checked.append(completion)
    return checked


def _golds(config: GroupRewardConfig, keywords: dict[str, Any], count: int, needed: bool) -> Sequence[Any] | None:
    if config.open_ended:
        return None
    if name := config.gold or next((key for column in GOLD_COLUMNS for key in keywords if key.lower() == column), None):
        return _column(keywords, name, count)
    if needed:
        warnings.warn(
            f"None of the columns {', '.join(GOLD_COLUMNS)} is there, so the reward is the verifier's preference "
            'alone. Name the column of the gold answer, gold="column", or say that there is none: open_ended=True',
            stacklevel=1,
        )
    return None


def _with_choices(gold: object, choices: object) -> object:
    """A gold that is a choice's index, from 0, or its letter, accepts that letter and that choice's text."""
    texts = choices.get("text") if isinstance(choices, Mapping) else choices
    if not isinstance(texts, list | tuple | np.ndarray):
        return gold
    letters = list(ascii_uppercase[: len(texts)])
    if isinstance(gold, str) and gold.strip() in letters:
        gold = letters.index(gold.strip())
    if not isinstance(gold, Integral) or isinstance(gold, bool):
        return gold
    if int(gold) not in range(len(letters)):
        raise ValueError(f"The gold {gold} is not the index, from 0, of one of its {len(texts)} choices")
    text = str(texts[int(gold)])
    return [letters[int(gold)], *([] if text.strip().upper() in letters else [text])]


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
    batched = "completions" in inspect.signature(correctness).parameters
    results = [correctness(**keywords)] if batched else list(map(correctness, finals, golds, strict=True))
    if inspect.isawaitable(results[0]):
        with ThreadPoolExecutor(1) as pool:  # This thread may have an event loop of its own.
            results = pool.submit(asyncio.run, _gathered(results)).result()
    return list(results[0]) if batched else results


async def _gathered(pending: list[Any]) -> list[Any]:
    return await asyncio.gather(*pending)
