"""A rollout's frames over its progress curve."""

from collections.abc import Sequence

import numpy as np
import PIL.Image
import PIL.ImageDraw
from matplotlib.figure import Figure

from verifier_rl.rewards.progress.shaping import evenly_spaced
from verifier_rl.rewards.scoring.evidence import Frame, as_shown

_VIDEO_WIDTH, _CHART_HEIGHT, _MARGIN = 384, 112, 12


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


def over_progress(frames: Frame, curve: Sequence[float]) -> list[Frame]:
    """A video's frames, each above the whole curve, which is drawn in bold as far as that frame."""
    height = 2 * round(_VIDEO_WIDTH * frames.shape[1] / frames.shape[2] / 2)
    top, bottom = height + _MARGIN, height + _CHART_HEIGHT - _MARGIN
    across = np.linspace(_MARGIN, _VIDEO_WIDTH - _MARGIN, len(curve))
    points = list(zip(across.tolist(), np.interp(curve, [0, 1], [bottom, top]).tolist(), strict=True))
    video = []
    for index, frame in enumerate(frames):
        picture = PIL.Image.new("RGB", (_VIDEO_WIDTH, height + _CHART_HEIGHT), "white")
        picture.paste(as_shown(PIL.Image.fromarray(frame)).resize((_VIDEO_WIDTH, height)))
        pen = PIL.ImageDraw.Draw(picture)
        pen.rectangle((_MARGIN, top, _VIDEO_WIDTH - _MARGIN, bottom), outline="lightgrey")
        pen.line(points, "lightsteelblue", 2)
        pen.line(points[: index + 1], "navy", 3)
        pen.circle(points[index], 4, "navy")
        pen.text((_MARGIN + 4, top + 2), f"progress {curve[index]:.2f}", "black")
        video.append(np.asarray(picture))
    return video
