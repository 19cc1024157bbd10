"""The process behind `algebra.equivalent`: a JSON list per line in, and one byte out: 1, 0, or ? for bad gold."""

import json
import logging
import os
import signal
import sys
from dataclasses import replace
from functools import lru_cache

import sympy
from math_verify import LatexExtractionConfig, grader, parse, verify

_ORPHAN_SECONDS = 30
# Its own removal of units takes the c from "a + b + c". Ours has run by now.
_EXTRACTION = LatexExtractionConfig(
    normalization_config=replace(LatexExtractionConfig().normalization_config, units=False)
)


@lru_cache(maxsize=4096)
def _parse(latex: str) -> sympy.Basic | sympy.MatrixBase | None:
    found = parse(f"\\boxed{{{latex}}}", [_EXTRACTION], "no_fallback", "first_match", parsing_timeout=None)
    return found[0] if found else None


def _clearly_differ(a: sympy.Basic, b: sympy.Basic) -> bool:
    """Whether two expressions differ, relative to their size, at one arbitrary point."""
    try:
        symbols = sorted(a.free_symbols | b.free_symbols, key=str)
        point = {symbol: sympy.Rational(137 + 31 * index, 101) for index, symbol in enumerate(symbols)}
        x, y = (side.evalf(40, subs=point) for side in (a, b))
        tolerance = 1e-5 if a.has(sympy.Float) or b.has(sympy.Float) else 1e-30
        # A value without precision is a zero that was not simplified.
        if not all(part.is_comparable for side in (x, y) for part in side.as_real_imag()):
            return False
        return bool(abs(x - y) > tolerance * max(abs(x), abs(y)))
    except Exception:  # Sets, matrices and the like: math-verify takes them apart and comes back here.
        return False


def _veto(name: str) -> None:
    """math-verify rounds to six decimals, so all tiny values are equal to it, and it simplifies hopeless pairs."""
    original = getattr(grader, name)
    setattr(grader, name, lambda a, b, *rest: not _clearly_differ(a, b) and original(a, b, *rest))


def _proportional(a: sympy.Basic, b: sympy.Basic) -> bool:
    try:
        ratio = sympy.simplify(sympy.nsimplify(a.doit(), rational=True) / sympy.nsimplify(b.doit(), rational=True))
    except Exception:  # Sets and matrices have no ratio.
        return bool(a == b)
    return bool(ratio.is_number and ratio.is_finite and ratio != 0)


def _answer(given: str | None, expected: str, proportional: bool = False) -> bytes:
    if (gold := _parse(expected)) is None:
        return b"?"
    if given is None or (guess := _parse(given)) is None:
        return b"0"
    if proportional:
        return b"1" if _proportional(guess, gold) else b"0"
    return b"1" if verify(gold, guess, timeout_seconds=None) else b"0"


def main() -> None:
    """Answers the pairs on standard input, until it closes."""
    replies = os.dup(1)
    os.dup2(2, 1)  # Whatever a library prints stays out of the replies.
    logging.disable(logging.CRITICAL)
    _veto("sympy_numeric_eq")
    _veto("sympy_symbolic_eq")
    _answer(r"\frac{x}{2}", r"\sqrt{2}")  # Builds the parser's tables outside any time limit.
    os.write(replies, b"1")
    alarm = getattr(signal, "alarm", lambda seconds: 0)  # Ends a worker that is stuck when its parent is killed.
    for line in sys.stdin:
        alarm(_ORPHAN_SECONDS)
        reply = _answer(*json.loads(line))
        alarm(0)
        os.write(replies, reply)


if __name__ == "__main__":
    main()
