"""Do two answers mean the same? Rules take them apart, and computer algebra settles the values."""

import re
from fractions import Fraction

from verifier_rl.rewards.answers import forms
from verifier_rl.rewards.answers.algebra import equivalent
from verifier_rl.rewards.answers.latex import unwrap_text
from verifier_rl.rewards.answers.units import split_unit

_DECIMAL = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)")
_FRACTION = re.compile(r"(-?)(\d+(?=\\))?(?:\\frac\{(\d+)\}\{(\d+)\}|\\frac(\d)(\d)|(\d+)/(\d+))")
_REPEATING = re.compile(r"(-?\d*\.(\d*))\\(?:overline|bar)\{(\d+)\}")
_POWER_OF_TEN = re.compile(r"(-?\d+(?:\.\d+)?) ?(?:\\times|\\cdot|\*) ?10\^(?:\{(-?\d{1,3})\}|(\d))")
_IDLE_SPACE = re.compile(r"(?<!\d) | (?!\d)")
_PERCENT = re.compile(r"\s*\\?%$")
_IN_BASE = re.compile(r"(-?[\dA-Z.]*\d[\dA-Z.]*)_\{?(\d+)\}?")
_RATIO = re.compile(r"[\d.]+(?: ?: ?[\d.]+)+")
_LETTER = re.compile(r"\\(?:text\w*|mathrm|begin|end|mathbb)\{[^{}]*\}|\\[a-zA-Z]+|([a-zA-Z])")
_MOST_PARTS = 24


def same(given: str, expected: str) -> bool:
    """Whether two normalised answers are equal."""
    if _IDLE_SPACE.sub("", given) == _IDLE_SPACE.sub("", expected):
        return True
    if (choice := forms.as_choice(expected)) and not (expected.islower() and len(expected) == 1):
        ours = forms.as_choice(given)
        return ours[0] == choice[0] if ours else bool(choice[1]) and same(given, choice[1])
    if (words := forms.as_words(expected)) and not re.search(r" (?:or|and) ", words):
        return words == forms.as_words((forms.as_named(given) or ("", given))[1])
    if time := forms.as_time(expected):
        other = forms.as_time(given)
        return other is not None and other[0] == time[0] and (other[1] == time[1] or None in (other[1], time[1]))
    given, expected = (_without_outer_font(answer) for answer in (given, expected))
    given, expected = (forms.as_intervals(answer) or answer for answer in (given, expected))
    ours_parts, their_parts = forms.parts_of(given), forms.parts_of(expected)
    if len(ours_parts) > 1 or len(their_parts) > 1:
        return _same_parts(ours_parts, their_parts)
    return _same_single(ours_parts[0], their_parts[0])


def is_readable(expected: str) -> bool:
    """Whether the rules can compare answers with this normalised one."""
    if not expected or forms.is_prose(expected):
        return False
    if forms.as_choice(expected) or forms.as_time(expected) or re.fullmatch(r"[\w .,'-]+", unwrap_text(expected)):
        return True
    values = [_PERCENT.sub("", split_unit(part)[0]) for part in forms.parts_of(_without_outer_font(expected))]
    return all(_rational(x) is not None or _in_base(x) or equivalent(None, x) is not None for x in values)


def _without_outer_font(answer: str) -> str:
    return unwrap_text(answer) if re.fullmatch(r"\\(?:text\w*|mbox|mathrm|mathbf) ?\{[^{}]*\}", answer) else answer


def _same_parts(ours: list[str], theirs: list[str]) -> bool:
    """In any order, unless one side is a point, or names several variables that the other does not."""
    if max(len(ours), len(theirs)) > _MOST_PARTS:
        return sorted(ours) == sorted(theirs)
    names = [{named[0] for named in map(forms.as_named, side) if named} for side in (ours, theirs)]
    points = [
        forms.as_tuple((forms.as_named(side[0]) or ("", side[0]))[1]) if len(side) == 1 else None
        for side in (ours, theirs)
    ]
    others_are_plain = not any(forms.as_tuple(part) for side in (ours, theirs) if len(side) > 1 for part in side)
    if (any(points) and others_are_plain) or (max(map(len, names)) > 1 and not all(names) and "_" not in str(names)):
        ours, theirs = (point[1] if point else side for point, side in zip(points, (ours, theirs), strict=True))
        return len(ours) == len(theirs) and all(map(same, ours, theirs, strict=True))
    matches = [[same(given, expected) for expected in theirs] for given in ours]
    return all(map(any, matches)) and all(map(any, zip(*matches, strict=True)))


def _same_single(given: str, expected: str) -> bool:
    ours, theirs = forms.as_named(given), forms.as_named(expected)
    if ours and theirs and ours[0].split("_")[0].lower() == theirs[0].split("_")[0].lower():
        return same(ours[1], theirs[1])
    if given.count("=") == expected.count("=") == 1:
        differences = ("({}) - ({})".format(*answer.split("=")) for answer in (given, expected))
        return bool(equivalent(*_with_cases_apart(*differences), proportional=True))
    if ours or theirs:
        return same(ours[1] if ours else given, theirs[1] if theirs else expected)
    if "=" in given + expected:
        given, expected = _last_of_chain(given), _last_of_chain(expected)
        return "=" not in given + expected and same(given, expected)
    ours_point, their_point = forms.as_tuple(given), forms.as_tuple(expected)
    if ours_point and their_point:
        alike = ours_point[0] == their_point[0] and len(ours_point[1]) == len(their_point[1])
        return alike and all(map(same, ours_point[1], their_point[1], strict=True))
    (given, our_unit), (expected, their_unit) = split_unit(given), split_unit(expected)
    return (our_unit <= their_unit or their_unit <= our_unit) and _same_value(given, expected)


def _last_of_chain(answer: str) -> str:
    """The end of `x = 2 + 3 = 5` or of `2 + 3 = 5`. An equation between unknowns stays whole."""
    first, *rest = answer.split("=")
    steps = [first, *rest[:-1]] if not forms.as_named(f"{first.strip()}=0") else rest[:-1]
    has_unknowns = any(letter for step in steps for letter in _LETTER.findall(step))
    return answer if not rest or has_unknowns else rest[-1].strip()


def _same_value(given: str, expected: str) -> bool:
    if given == expected:
        return True
    bare_given, ours_percent = _PERCENT.subn("", given)
    bare_expected, theirs_percent = _PERCENT.subn("", expected)
    if ours_percent or theirs_percent:  # 10% is 0.1, and also the answer 10 to "what percentage?".
        hundredth = r"\frac{{{}}}{{100}}".format
        return _same_value(bare_given, bare_expected) or _same_value(
            hundredth(bare_given) if ours_percent else given, hundredth(bare_expected) if theirs_percent else expected
        )
    ours, theirs = _in_base(given), _in_base(expected)
    if ours and theirs:
        return ours == theirs
    if ours or theirs:  # The problem names the base, so one side may leave it out.
        return (ours[0] if ours else given) == (theirs[0] if theirs else expected)
    if _RATIO.fullmatch(given) and _RATIO.fullmatch(expected):
        return _same_ratio(*([_rational(term.strip()) or 0 for term in x.split(":")] for x in (given, expected)))
    a, b = _rational(given), _rational(expected)
    if a is not None and b is not None:
        # A decimal close to a fraction may be its rounding, which the algebra decides.
        may_be_rounded = ("." in given) != ("." in expected) and 0 < abs(a - b) <= abs(b) / 1000
        if not may_be_rounded:
            return a == b
    # The parser passes over what it cannot read, and would take "5 is wrong" for 5.
    if (
        re.search(r"\\text\w* ?\{[^{}]*[a-zA-Z]{2}", given)
        and unwrap_text(given).lower() != unwrap_text(expected).lower()
    ):
        return False
    spelt = (str(value) if value is not None and "." not in x else x for x, value in ((given, a), (expected, b)))
    return bool(equivalent(*_with_cases_apart(*spelt)))


def _same_ratio(ours: list[Fraction | int], theirs: list[Fraction | int]) -> bool:
    alike = len(ours) == len(theirs) and any(ours)
    return alike and all(a * sum(theirs) == b * sum(ours) for a, b in zip(ours, theirs, strict=True))


def _with_cases_apart(given: str, expected: str) -> tuple[str, str]:
    """The parser lowers every letter. So where an answer has R beside r, each R gets a subscript."""
    letters = [set(_LETTER.findall(answer)) - {""} for answer in (given, expected)]
    twins = {letter for each in letters for letter in each if letter.isupper() and letter.lower() in each}

    def renamed(answer: str) -> str:
        return _LETTER.sub(lambda found: f"{{{found[0].lower()}_{{99}}}}" if found[1] in twins else found[0], answer)

    return renamed(given), renamed(expected)


def _in_base(text: str) -> tuple[str, ...] | None:
    match = _IN_BASE.fullmatch(re.sub(r"\\text\{(\w+)\}| ", r"\1", text))
    return match and match.groups()


def _rational(text: str) -> Fraction | None:
    if _DECIMAL.fullmatch(text):
        return Fraction(text)
    if match := _POWER_OF_TEN.fullmatch(text):
        return Fraction(f"{match[1]}e{match[2] or match[3]}")
    if match := _REPEATING.fullmatch(text):
        tail = Fraction(int(match[3]), (10 ** len(match[3]) - 1) * 10 ** len(match[2]))
        return Fraction(f"{match[1]}0") + (-tail if text.startswith("-") else tail)
    if match := _FRACTION.fullmatch(text):
        top, bottom = (int(part) for part in match.groups()[2:] if part)
        return (int(match[2] or 0) + Fraction(top, bottom)) * (-1 if match[1] else 1) if bottom else None
    return None
