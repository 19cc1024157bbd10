"""Is a response's final answer the gold answer?"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from verifier_rl.rewards.answers.algebra import WORKERS
from verifier_rl.rewards.answers.equality import is_readable, same
from verifier_rl.rewards.answers.extraction import boxed_parts, final_answer, gold_answers
from verifier_rl.rewards.answers.forms import parts_of
from verifier_rl.rewards.answers.latex import normalise

_LONGEST = 1000


def check_answer(response: str, gold: object) -> bool | None:
    r"""Whether the final answer after the thinking is the gold answer.

    It works from any thread or process, and a comparison that passes a hard time limit counts as wrong.

    Args:
        response: The model's whole text. Its answer is in a box, in `<answer>` tags, or on a last line after `####`.
        gold: A number, a bare answer, a worked solution with a box, one that ends in GSM8K's `#### answer`, or a
            list of accepted answers.

    Returns:
        True or False, or None if the gold cannot be read.

    Example:
        ```python
        from verifier_rl.rewards import check_answer

        assert check_answer(r"So it is \boxed{0.5}.", r"\frac{1}{2}")
        ```
    """
    if not isinstance(response, str):
        raise TypeError(f"The response must be text, not {type(response).__name__}")
    accepted = [normalise(answer) for answer in gold_answers(gold) if len(answer) <= _LONGEST]
    if not (accepted := list(filter(is_readable, accepted))):
        return None
    if (given := final_answer(response)) is None or len(given) > _LONGEST:
        return False
    given, boxes = normalise(given), boxed_parts(response)
    for expected in accepted:
        # An answer of several parts may have a box for each, anywhere, as long as there is no box to spare.
        one_each = 1 < len(boxes) == len(parts_of(expected)) and sum(map(len, boxes)) <= _LONGEST
        if same(given, expected) or (one_each and same(", ".join(map(normalise, boxes)), expected)):
            return True
    return False


def check_answers(responses: Sequence[str], golds: Sequence[object]) -> list[bool | None]:
    """`check_answer` for each pair, on several cores."""
    with ThreadPoolExecutor(WORKERS) as pool:
        return list(pool.map(check_answer, responses, golds))


def readable(gold: object) -> bool:
    """Whether the rules can compare answers with this gold."""
    return check_answer("", gold) is not None
