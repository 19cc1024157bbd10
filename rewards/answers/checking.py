"""Is a response's final answer the gold answer? Cheap rules go first, and computer algebra settles the rest."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

from verifier_rl.rewards.answers.algebra import WORKERS, equivalent
from verifier_rl.rewards.answers.latex import MAX_ANSWER_LENGTH, after_thinking, gold_answer, last_box, normalise

_DECIMAL = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)")
_FRACTION = re.compile(r"(-?)(?:\\frac\{(\d+)\}\{(\d+)\}|\\frac(\d)(\d)|(\d+)/(\d+))")
_PERCENT = re.compile(r"\s*\\?%$")
_IN_BASE = re.compile(r"(-?[\dA-Z.]*\d[\dA-Z.]*)_\{?(\d+)\}?")


def check_answer(response: str, gold: object) -> bool | None:
    r"""Whether the last box after the thinking holds the gold answer.

    It works from any thread or process, and a comparison that passes a hard time limit counts as wrong.

    Args:
        response: The model's whole text.
        gold: A number, a bare answer, a worked solution with a box, or one that ends in GSM8K's `#### answer`.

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
    if (expected := gold_answer(gold)) is None or len(expected) > MAX_ANSWER_LENGTH:
        return None
    given = last_box(after_thinking(response))
    expected = normalise(expected)
    if given is None or len(given) > MAX_ANSWER_LENGTH:
        return False if _readable(expected) else None
    return _same(normalise(given), expected)


def check_answers(responses: Sequence[str], golds: Sequence[object]) -> list[bool | None]:
    """`check_answer` for each pair, on several cores."""
    with ThreadPoolExecutor(WORKERS) as pool:
        return list(pool.map(check_answer, responses, golds))


def readable(gold: object) -> bool:
    """Whether the rules can compare answers with this gold."""
    return check_answer("", gold) is not None


def _readable(expected: str) -> bool:
    expected = _PERCENT.sub("", expected)
    return _rational(expected) is not None or _in_base(expected) is not None or equivalent(None, expected) is not None


def _same(given: str, expected: str) -> bool | None:
    if given == expected:
        return True if expected else None
    bare_given, ours_percent = _PERCENT.subn("", given)
    bare_expected, theirs_percent = _PERCENT.subn("", expected)
    if ours_percent or theirs_percent:  # 10% is 0.1, and also the answer 10 to "what percentage?".
        hundredth = r"\frac{{{}}}{{100}}".format
        return _same(bare_given, bare_expected) or _same(
            hundredth(bare_given) if ours_percent else given, hundredth(bare_expected) if theirs_percent else expected
        )
    ours, theirs = _in_base(given), _in_base(expected)
    if ours and theirs:
        return ours == theirs
    if ours or theirs:  # The problem names the base, so one side may leave it out.
        return (ours[0] if ours else given) == (theirs[0] if theirs else expected)
    a, b = _rational(given), _rational(expected)
    if a is not None and b is not None:
        # A decimal close to a fraction may be its rounding, which the algebra decides.
        may_be_rounded = ("." in given) != ("." in expected) and 0 < abs(a - b) <= abs(b) / 1000
        if not may_be_rounded:
            return a == b
    return equivalent(given, expected)


def _in_base(text: str) -> tuple[str, ...] | None:
    match = _IN_BASE.fullmatch(re.sub(r"\\text\{(\w+)\}| ", r"\1", text.rpartition("=")[2]))
    return match and match.groups()


def _rational(text: str) -> Fraction | None:
    if _DECIMAL.fullmatch(text):
        return Fraction(text)
    if match := _FRACTION.fullmatch(text):
        top, bottom = (int(part) for part in match.groups()[1:] if part)
        return Fraction(-top if match[1] else top, bottom) if bottom else None
    return None
