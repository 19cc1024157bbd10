"""Self-contained HTML pages, and the figures on them. All text is escaped here."""

import base64
import io
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from verifier_rl.rewards.progress.shaping import evenly_spaced
from verifier_rl.rewards.scoring.evidence import Frame
from verifier_rl.rewards.storage import replacing

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 76rem; margin: 2rem auto; padding: 0 1rem; color: #1c1c1c }
table { border-collapse: collapse; margin: 1rem 0 } img { max-width: 100% }
th, td { text-align: left; padding: .3rem 1rem .3rem 0; border-bottom: 1px solid #ddd; vertical-align: top }
pre { white-space: pre-wrap; background: #f5f5f5; padding: .7rem; font-size: 13px }
"""


class Page:
    def __init__(self, title: str) -> None:
        self._parts = [f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(title)}</title>']
        self._parts.append(f"<style>{_STYLE}</style>")
        self.text(title, "h1")

    def text(self, text: str, tag: str = "p") -> None:
        self._parts.append(f"<{tag}>{escape(text)}</{tag}>")

    def table(self, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        lines = ["".join(f"<th>{escape(name)}</th>" for name in header)]
        lines += ["".join(f"<td>{escape(show(cell))}</td>" for cell in row) for row in rows]
        self._parts.append(f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>")

    def figure(self, figure: Figure, description: str) -> None:
        figure.savefig(data := io.BytesIO(), format="png", dpi=100)
        self.image(data.getvalue(), description)

    def image(self, png: bytes, description: str) -> None:
        self._parts.append(
            f'<p><img alt="{escape(description)}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'
        )

    def write(self, path: Path) -> None:
        with replacing(path) as partial:
            partial.write_text("\n".join(self._parts), encoding="utf-8")


def show(value: Any) -> str:
    """A number, an estimate with its interval, or text."""
    if isinstance(value, dict):
        return show(value["value"]) + (
            f" ({show(value['ci95'][0])} to {show(value['ci95'][1])})" if value["ci95"] else ""
        )
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return "–" if value is None else str(value)


def filmstrip(frames: Frame, curve: Sequence[float], title: str) -> Figure:
    """Up to ten of a rollout's frames, each above its point on the progress curve."""
    shown = evenly_spaced(len(frames), 10)
    height = 9.3 / len(shown) * frames.shape[1] / frames.shape[2]  # In inches, so that the frames keep their shape.
    figure = Figure(figsize=(10, height + 2.3), layout="constrained")
    top, bottom = figure.subplots(2, 1, height_ratios=[height, 1.5])
    top.imshow(np.concatenate(frames[shown], axis=1), aspect="auto")
    top.axis("off")
    top.set_title(title, parse_math=False, loc="left", fontsize=10)
    half = (len(frames) - 1) / max(1, len(shown) - 1) / 2 or 0.5
    bottom.plot(curve, marker="o", markevery=shown)
    bottom.set(
        xlim=(-half, len(frames) - 1 + half), ylim=(-0.05, 1.05), xlabel="frame", ylabel="progress", xticks=shown
    )
    bottom.grid(alpha=0.3)
    return figure


def text_table(rows: Sequence[Sequence[Any]]) -> str:
    """For a terminal."""
    cells = [[show(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells)
