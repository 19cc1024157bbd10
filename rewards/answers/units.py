"""Tell an answer's value from the unit or the noun that follows it."""

import re

from verifier_rl.rewards.answers.latex import unwrap_text

_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SHORT = {
    **{"mm": "millimeter", "cm": "centimeter", "m": "meter", "km": "kilometer", "in": "inch", "inche": "inch"},
    **{"ft": "foot", "feet": "foot", "yd": "yard", "mi": "mile", "mg": "milligram", "g": "gram", "kg": "kilogram"},
    **{"lb": "pound", "oz": "ounce", "ml": "milliliter", "l": "liter", "s": "second", "sec": "second"},
    **{"min": "minute", "h": "hour", "hr": "hour", "mph": "mile hour", "kph": "kilometer hour", "deg": "degree"},
}
_SAYS_NOTHING = {"square", "sq", "cubic", "unit", "per", "of", "degree"}
_CHANGES_THE_VALUE = re.compile(
    r"\b(?:or|and|not|no|is|than|more|less|fewer|least|most|plus|minus|times|over|root|pi|factorial|squared|cubed|wrong"
    r"|half|halves|thirds?|quarters?|(?:four|fif|six|seven|eigh|nin|ten|hundred|thousand)ths?|[ap]\.? ?m)\b|^[ie]$"
)
_FONT_TAIL = re.compile(
    r"(.*?[\d})ic])((?:(?:\s|\\[ ,;]|~)*\\(?:text|mbox|mathrm)\w* ?\{[a-zA-Z ./^\d-]+\}(?:\^\{?[23]\}?)?/?)+)"
)
_PLAIN_TAIL = re.compile(r"(-?[\d.]+|.*[\d})](?= ))( ?[a-zA-Z][a-zA-Z ./]*(?:\^\{?[23]\}?)?)")
_DEGREES = re.compile(r"\s*\^\s*(?:\\circ|\{\\circ\s*\})\s*[CF]?$")


def split_unit(answer: str) -> tuple[str, set[str]]:
    """The value, times any word such as million, and the words of its unit, each spelt one way."""
    if match := _FONT_TAIL.fullmatch(answer):
        words = unwrap_text(match[2])
    else:
        match = _PLAIN_TAIL.fullmatch(answer)
        words = match[2] if match and _is_plain_unit(*match.groups()) else ""
    words = re.sub(r"\^\{?[23]\}?", "", words).strip().lower()
    if not match or not words or _CHANGES_THE_VALUE.search(words) or re.search(r"\d", words):
        return _DEGREES.sub("", answer), set()
    value, unit = _DEGREES.sub("", match[1].strip()), set[str]()
    for word in re.findall("[a-z]+", words):
        word = word if len(word) == 1 else word.removesuffix("s")
        if word in _SCALES:
            value = rf"{value} \cdot {_SCALES[word]}"
        elif word == "percent":
            value += r"\%"
        else:
            unit.update(_SHORT.get(word, word.replace("tre", "ter")).split())
    return value, unit - _SAYS_NOTHING


def _is_plain_unit(value: str, tail: str) -> bool:
    """A few letters are a product of variables, unless they follow a plain number and are a unit's usual name."""
    first = re.split(r"[^a-z]", tail.strip().lower())[0]
    if len(first) > 3 and tail.startswith(" "):
        return True
    return bool(re.fullmatch(r"-?[\d.]+", value)) and first in _SHORT and (len(first) > 1 or tail.startswith(" "))
