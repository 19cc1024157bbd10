"""From a distribution over letters to a number in [0, 1]. A is best."""

import numpy as np

from verifier_rl.configs.verifier import LETTERS
from verifier_rl.rewards.errors import VerifierError
from verifier_rl.rewards.scoring.evidence import Floats


def level_of(token: str) -> int | None:
    """The level that a token spells, with or without spaces around it. A word is not a letter."""
    letter = token.strip()
    return LETTERS.index(letter) if len(letter) == 1 and letter in LETTERS else None


def read_scores(probabilities: Floats, min_mass: float, discrete: bool) -> Floats | VerifierError:
    """One score per row of [slots, levels] probabilities, which need not sum to 1."""
    mass = probabilities.sum(axis=-1)
    if not np.isfinite(mass).all():
        return VerifierError("The model's probabilities are not finite. In float16, try bfloat16 or float32.")
    if mass.min() <= 0 or mass.min() < min_mass:
        return VerifierError(
            f"The score is unreadable: {mass.min():.2g} of the probability is on the letters, and "
            f"min_mass is {min_mass:g}. Use a model that follows the prompt, or fit one with `verifier-rl fit`."
        )
    values = np.linspace(1, 0, probabilities.shape[-1])
    scores: Floats = values[probabilities.argmax(axis=-1)] if discrete else probabilities @ values / mass
    return scores.clip(0, 1)


def spread(scores: Floats, levels: int) -> Floats:
    """For each score, the distribution on its two nearest levels that has it as its expectation."""
    place = (1 - scores[..., None]) * (levels - 1)
    probabilities: Floats = np.maximum(0, 1 - np.abs(place - np.arange(levels)))
    return probabilities
