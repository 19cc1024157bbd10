"""A rollout's frames over its progress curve."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from verifier_rl.rewards.progress.shaping import evenly_spaced
from verifier_rl.rewards.scoring.evidence import Frame


def filmstrip(frames: Frame, curve: Sequence[float], title: str) -> Figure:
    """Up to ten of a rollout's frames, each above its point on the progress curve."""
    shown = evenly_spaced(len(frames), 10)
    height = 9.3 / len(shown) * frames.shape[1] / frames.shape[2]  # In inches, so that the frames keep their shape.
    figure = Figure(figsize=(10, height + 2.3), layout="constrained")
    top, bottom = figure.subplots(2, 1, height_ratios=[height, 1.5])
    top.imshow(np.concatenate(frames[shown], axis=1), aspect="auto")
    top.axis("off")
    top.set_title(title, parse_math=False, loc="left", fontsize=10)
    frames_per_picture = (len(frames) - 1) / (len(shown) - 1) if len(shown) > 1 else 1
    half = frames_per_picture / 2
    bottom.plot(curve, marker="o", markevery=shown)
    bottom.set(
        xlim=(-half, len(frames) - 1 + half), ylim=(-0.05, 1.05), xlabel="frame", ylabel="progress", xticks=shown
    )
    bottom.grid(alpha=0.3)
    return figure
