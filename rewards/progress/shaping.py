"""From a progress curve to the reward that is added at each step."""

import numpy as np

from verifier_rl.configs.shaping import ShapingConfig
from verifier_rl.rewards.scoring.evidence import Floats


def evenly_spaced(length: int, count: int) -> list[int]:
    """Up to `count` indices below `length`, the first and the last among them."""
    gap = (length - 1) / max(1, count - 1)
    return sorted({round(index * gap) for index in range(count)})


def needs_progress(config: ShapingConfig, success: bool | None) -> bool:
    """Whether this form of shaping scores an episode with this outcome."""
    return config.form != "paper" or bool(success)


def bounded(curve: Floats, config: ShapingConfig, ended_in_failure: bool) -> Floats:
    """A refitted head's raw scores, as the shaping may use them.

    Failures scatter around 0, so clipping there would remove much of the slope that leads away from them. A failed
    ending counts as the episode's worst state at best, so that a head which overrates it cannot pay for giving up.
    """
    curve = curve.clip(0 if config.form.startswith("paper") else -1, 1)
    if ended_in_failure:
        curve[-1] = min(0, curve.min())
    return curve


def shaping_bonus(progress: Floats, config: ShapingConfig, terminated: bool, success: bool | None) -> Floats:
    """What each of T steps gains, given the progress of its T + 1 states."""
    after = np.array(progress[1:], dtype=np.float64)
    if not needs_progress(config, success):
        return np.zeros_like(after)
    if config.form == "potential":
        after[-1] *= not terminated
        bonus = config.gamma * after - progress[:-1]
    elif config.form == "cost":
        # No step is paid, so lingering never gains. The env's word that the task is done outranks the verifier's,
        # and a failed ending costs what staying in its state would, so that giving up never gains either. An ending
        # of unknown outcome may be the goal, so it is a step like any other.
        bonus = after - 1
        if terminated and success is not None:
            bonus[-1] = 0 if success else bonus[-1] / (1 - config.gamma)
    else:
        bonus = after
    return config.weight * bonus
