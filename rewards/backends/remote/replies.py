"""Letter probabilities from the logprobs in a server's reply."""

import math
import re
from collections.abc import Sequence

import numpy as np

from verifier_rl.configs.verifier import LETTERS
from verifier_rl.rewards.errors import VerifierError
from verifier_rl.rewards.scoring.evidence import Floats
from verifier_rl.rewards.scoring.letters import level_of

Alternatives = Sequence[tuple[str, float]]
"""Tokens and their log-probabilities at one position."""

_GRADE = re.compile(rf"[{LETTERS}] *(?:[<.)\n]|\Z)")
"""A letter that stands alone, and is not the first word of a sentence."""


def letter_probabilities(alternatives: Alternatives, prefix: str = "") -> Floats:
    """Spellings add up. `prefix` is the end of the tag, where the tokenizer joins that to the letter."""
    probabilities = np.zeros(len(LETTERS))
    for token, logprob in alternatives:
        if token.startswith(prefix) and (level := level_of(token.removeprefix(prefix))) is not None:
            probabilities[level] += math.exp(logprob)
    if not probabilities.sum() <= 1.01:
        raise VerifierError("The server's values are not log-probabilities")
    return probabilities


def after_tags(positions: Sequence[tuple[str, Alternatives]], slots: Sequence[str]) -> Floats:
    """For a reply that the model wrote freely: each slot's probabilities where the letter after its last tag stands."""
    text = "".join(token for token, _ in positions)
    ends = np.cumsum([len(token) for token, _ in positions])
    rows = []
    for slot in slots:
        if not (tags := list(re.finditer(rf"<{slot}>\s*(?=\S)", text))) or not _GRADE.match(text, tags[-1].end()):
            raise ValueError(f"the reply has no grade after <{slot}>: {text[:80]!r}")
        index = int(np.searchsorted(ends, tags[-1].end(), "right"))
        token, alternatives = positions[index]
        rows.append(letter_probabilities(alternatives, token[: tags[-1].end() - ends[index] + len(token)].strip()))
    return np.array(rows)
