"""Recognise the forms that an answer takes: a choice, words, a time, a list, a named value or an inequality."""

import re

from verifier_rl.rewards.answers.latex import unwrap_text

_CHOICE = re.compile(r"\(([A-J])\)[.:]?\s*(.*)|([A-Ja-j])(?:[.):](?:\s+(.*))?)?")
_WORDS = re.compile(r"[^\W\d_]+(?:(?:[ ']|(?<=\w\w)-(?=\w\w))[^\W\d_]+)*")
_VARIABLES = re.compile(r"[a-d ]+|[w-z ]+|[p-s ]+|[mn ]+|[uv ]+")
_CLOCK = re.compile(r"0?(\d?\d:[0-5]\d) ?(?:([ap])\.? ?m\.?)?")
_NAME = r"(?:[a-zA-Z]|\\[a-z]+ ?|(?:\\angle )?[A-Z]{1,4})(?:_\{?\w+\}?)?(?:\([a-z]\))?"
_NAMED = re.compile(rf"({_NAME}|\({_NAME}(?:, ?{_NAME})+\))\s*(?:=|\\in\b)\s*([^=]+)")
_SEPARATOR = re.compile(r"\\[{}]|\\(?:begin|end)\b|\\[,;]|[(\[{}\])]|[,;]|\s(?:or|and)\s")
_SIGN = re.compile(r"\s*(<=?|>=?|\\[lg]eq?(?:slant)?\b|\\[lg]t\b)\s*")
_PROSE_WORDS = 12


def as_choice(answer: str) -> tuple[str, str] | None:
    """The letter, and whatever follows it, of an answer such as `(C) 48`."""
    match = _CHOICE.fullmatch(unwrap_text(answer))
    if match is None or re.match(
        r"(?:[,&/]|or\b|and\b|\(?[A-J][).]?$)|.*\([A-J]\)", rest := match[2] or match[4] or ""
    ):
        return None
    return (match[1] or match[3]).upper(), rest


def as_words(answer: str) -> str | None:
    """The answer in lower case, if it is words and not a product of variables."""
    text = unwrap_text(answer).rstrip(".!")
    is_product = _VARIABLES.fullmatch(answer) and len(set(answer.replace(" ", ""))) == len(answer.replace(" ", ""))
    return text.casefold() if len(text) > 1 and _WORDS.fullmatch(text) and not is_product else None


def is_prose(answer: str) -> bool:
    """Whether it is a reference to read, which no answer could match word for word."""
    return len(re.findall(r"(?<![\\\w])[^\W\d_]{2,}\b(?:[,.]? |\.?$)", answer)) >= _PROSE_WORDS


def as_time(answer: str) -> tuple[str, str | None] | None:
    """The hours and minutes, and a or p if the answer says which."""
    match = _CLOCK.fullmatch(unwrap_text(answer).lower())
    return match and (match[1], match[2])


def as_named(answer: str) -> tuple[str, str] | None:
    """The name and the value of an answer such as `x = 5`."""
    match = _NAMED.fullmatch(answer)
    return match and (match[1].replace(" ", ""), match[2])


def parts_of(answer: str) -> list[str]:
    """The entries of a list or a set, with each ± as two. Any other answer is its own one part."""
    text = re.sub(r"\\(?:text|mbox)\w* ?\{\s*(,?\s*(?:or|and))\s*\}", r" \1 ", answer)
    if (
        text.startswith(r"\{")
        and text.endswith(r"\}")
        and text.count(r"\{") == 1
        and not re.search(r"[|:]|\\mid", text)
    ):
        text = text[2:-2]
    parts, depth, start = [], 0, 0
    for mark in _SEPARATOR.finditer(text):
        if mark[0] in ("(", "[", "{", r"\{", r"\begin"):
            depth += 1
        elif mark[0] in (")", "]", "}", r"\}", r"\end"):
            depth -= 1
        elif depth == 0 and not mark[0].startswith("\\"):
            parts.append(text[start : mark.start()])
            start = mark.end()
    parts = [
        re.sub(r"^(?:\s|\\[ ,;]|\\q?quad|and )+|(?:\s|\\[ ,;]?|\\q?quad)+$", "", x) for x in (*parts, text[start:])
    ]
    signed = [
        re.sub(r"(?:^|(?<==))\s*\+\s*", "", part.replace(r"\pm", sign)) if r"\pm" in part else part
        for part in parts
        for sign in ("+-" if part.count(r"\pm") == 1 else [r"\pm"])
    ]
    return [part for part in signed if part] or [answer]


def as_tuple(answer: str) -> tuple[str, list[str]] | None:
    """The brackets and the entries of a point or an interval."""
    if not re.fullmatch(r"[(\[].*,.*[)\]]", answer) or re.search(r"\\pm|\\cup|[)\]].*[(\[].*,", answer):
        return None
    entries = parts_of(answer[1:-1])
    return (answer[0] + answer[-1], entries) if len(entries) > 1 else None


def as_intervals(answer: str) -> str | None:
    """Inequalities that bound one variable, and that `or` joins, as a union of intervals."""
    intervals = [_as_interval(part) for part in parts_of(answer)]
    return None if None in intervals or re.search(r"\band\b", answer) else r" \cup ".join(map(str, intervals))


def _as_interval(inequality: str) -> str | None:
    pieces = _SIGN.split(inequality)
    terms, signs = pieces[::2], pieces[1::2]
    descends = {">" in sign or sign.startswith(r"\g") for sign in signs}
    variables = [index for index, term in enumerate(terms) if re.fullmatch(r"[a-zA-Z]|\\(?:theta|alpha|lambda)", term)]
    if len(descends) != 1 or len(variables) != 1 or len(terms) > 3:
        return None
    at, closed = variables[0], ["=" in sign or "e" in sign for sign in signs]
    if descends.pop():
        terms, closed, at = terms[::-1], closed[::-1], len(terms) - 1 - at
    if len(terms) == 3 and at != 1:
        return None
    low = f"{'[' if closed[at - 1] else '('}{terms[at - 1]}" if at else r"(-\infty"
    high = f"{terms[at + 1]}{']' if closed[at] else ')'}" if at + 1 < len(terms) else r"\infty)"
    return f"{low},{high}"
