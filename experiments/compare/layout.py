"""The files of a comparison's folder."""

from pathlib import Path

FORMAT_VERSION = 1
PLAN = "comparison.json"
"""The settings, and each arm's seeds."""
FAILURE = "failure.txt"
"""In a run's folder: why it did not finish."""
LOG = "log.txt"
"""In a local run's folder: all that it printed."""


def run_folder(out: Path, arm: str, seed: int) -> Path:
    """The folder of one run of the comparison in `out`."""
    return out / arm / f"seed-{seed}"
