"""Find a final answer in text, and spell it one way."""

import re
import unicodedata
from decimal import Decimal
from numbers import Real

MAX_ANSWER_LENGTH = 1000

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_BRACES = re.compile(r"\\.|[{}]", re.DOTALL)
_SYMBOLS = str.maketrans(
    {
        **{"−": "-", "–": "-", "⁄": "/", "×": r"\times ", "÷": "/", "·": r"\cdot ", "⋅": r"\cdot ", "°": r"^\circ "},
        **{"±": r"\pm ", "∞": r"\infty ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "∪": r"\cup ", "∈": r"\in "},
        **{"√": r"\sqrt", "∛": r"\sqrt[3]", "∜": r"\sqrt[4]", "∅": r"\emptyset "},
    }
)
_PLAIN_WORDS = re.compile(
    r"(\\(?:text|mbox|mathrm)\w*\{[^{}]*\})|(?<![\\a-zA-Z])(pi|sqrt|sin|cos|tan|log|ln|inf(?:inity|ty)?)(?![a-zA-Z])"
)
_UNIT = re.compile(
    r"(?<=[\d})i])(?:\s|\\[ ,;]|~)*"
    r"(?:\\(?:text|mbox|mathrm)\w*\{(?P<text>[a-zA-Z ./-]+)\}|(?<= )(?P<plain>[ckm]m|kg|ft|[a-z]{4,}(?: [a-z]{3,})?))"
    r"(?:\^\{?[23]\}?)?$"
)
_NOT_A_UNIT = re.compile(r"hundred|thousand|illion|\b[ap]\.? ?m\b|^\s*[ie]\s*$", re.IGNORECASE)


def after_thinking(response: str) -> str:
    """What follows the thinking: nothing, if the thinking was never closed."""
    final = response.rpartition("</think>")[2]
    return "" if "<think>" in final else final


def last_box(text: str) -> str | None:
    """What the last box holds. None if there is none, or it is empty or unfinished."""
    if not (boxes := list(_BOX.finditer(text))):
        return None
    rest = text[boxes[-1].end() :]
    if not rest.startswith("{"):
        bare = re.match(r"-?\d+(?:\.\d+)?", rest)
        return bare and bare.group()
    depth = 0
    for mark in _BRACES.finditer(rest):
        depth += {"{": 1, "}": -1}.get(mark.group(), 0)
        if depth == 0:
            return rest[1 : mark.start()].strip() or None
    return None


def gold_answer(gold: object) -> str | None:
    """The answer in a data set's cell: bare, boxed in a worked solution, or after GSM8K's ####."""
    if isinstance(gold, Real) and not isinstance(gold, bool):
        number = Decimal(str(gold))
        return f"{number:f}" if number.is_finite() else None
    if not isinstance(gold, str):
        return None
    if _BOX.search(gold):
        return last_box(gold)
    return gold.rpartition("####")[2].strip() or None


def normalise(answer: str) -> str:
    """LaTeX, whether the answer came as LaTeX, Unicode or plain text."""
    text = re.sub("[⁰¹²³⁴-⁹⁻]+", lambda run: f"^{{{run.group()}}}", answer)
    text = re.sub("[₀-₉]+", lambda run: f"_{{{run.group()}}}", text)
    text = re.sub("[¼-¾⅐-⅞]", lambda c: r"\frac{" + unicodedata.normalize("NFKC", c[0]).replace("⁄", "}{") + "}", text)
    text = unicodedata.normalize("NFKC", text).translate(_SYMBOLS).replace("**", "^")
    text = re.sub("[α-ω]", _greek_command, text)
    text = _PLAIN_WORDS.sub(lambda m: m[1] or "\\" + ("infty" if m[2].startswith("inf") else m[2]) + " ", text)
    while (root := _brace_root(text)) != text:
        text = root
    text = re.sub(r"(?<=\d)(?:\{,\}|,\\!|\\,)\s*(?=\d{3}(?!\d))", "", text)
    text = re.sub(r"\\(?:left|right|displaystyle)(?![a-zA-Z])|\\!|\\?\$|^\\[(\[]|\\[)\]]$", "", text.strip())
    text = re.sub(r"\\[dt]frac", r"\\frac", text)
    text = re.sub(r"\\frac(\\pi) ?(\d)", r"\\frac{\1}{\2}", text)
    text = re.sub(r"(?<=[a-z]) \{", "{", " ".join(text.split())).rstrip(".,")
    text = re.sub(r"^\\text\w*\{ ?(\(?[A-Z]\)?(?:, ?\(?[A-Z]\)?)+) ?\}$", r"\1", text)  # Several choices.
    unit = _UNIT.search(text)
    return text[: unit.start()] if unit and not _NOT_A_UNIT.search(unit["text"] or unit["plain"]) else text


def _greek_command(letter: re.Match[str]) -> str:
    name = unicodedata.name(letter.group()).split()[-1].lower()
    return "\\lambda " if name == "lamda" else f"\\{name} "  # Unicode spells it without the b.


def _brace_root(text: str) -> str:
    """Give one root the whole number or bracket that follows it."""
    if not (root := re.search(r"(\\sqrt(?:\[\d\])?)\s*(?:(\d+(?:\.\d+)?)|\()", text)):
        return text
    if root[2]:
        return f"{text[: root.start()]}{root[1]}{{{root[2]}}}{text[root.end() :]}"
    depth = 1
    for end in range(root.end(), len(text)):
        depth += {"(": 1, ")": -1}.get(text[end], 0)
        if depth == 0:
            return f"{text[: root.start()]}{root[1]}{{{text[root.end() : end]}}}{text[end + 1 :]}"
    return text
