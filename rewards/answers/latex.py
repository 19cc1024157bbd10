"""Spell an answer one way."""

import re
import unicodedata
from decimal import Decimal

_FONT = re.compile(r"\\(?:text\w*|mbox|mathrm|mathbf|boldsymbol) ?\{([^{}]*)\}")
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


def normalise(answer: str) -> str:
    """LaTeX, whether the answer came as LaTeX, Unicode or plain text."""
    text = re.sub(r"^\*\*(.+)\*\*$|[€£¥₹]", r"\1", answer.strip())
    text = re.sub("[⁰¹²³⁴-⁹⁻]+", lambda run: f"^{{{run.group()}}}", text)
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
    text = re.sub(r"^(-?\d+) (\d+)/(\d+)$", r"\1\\frac{\2}{\3}", text)
    text = re.sub(r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([-+]?\d+)$", _scientific, text)
    return re.sub(r"^-?\d{1,3}(?:[, ]\d{3})+(?![\d,/])", lambda number: re.sub("[, ]", "", number[0]), text)


def unwrap_text(text: str) -> str:
    """The text without the commands that only choose a font, and with plain spaces for LaTeX's."""
    while (inner := _FONT.sub(r" \1 ", text)) != text:
        text = inner
    return " ".join(re.sub(r"\\[ ,;:]|\\q?quad|~", " ", text).split())


def _scientific(number: re.Match[str]) -> str:
    """Written out, unless it is huge, or reads as Euler's number plus a digit."""
    mantissa, exponent = number.groups()
    if len(exponent) > 4 or (exponent[0] == "+" and len(exponent) == 2 and "." not in mantissa):
        return number[0]
    return f"{Decimal(number[0]):f}"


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
