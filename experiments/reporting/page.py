"""Self-contained HTML pages, and tables for a terminal. All text is escaped here."""

import base64
import io
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from matplotlib.figure import Figure

from verifier_rl.rewards.storage import replacing

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 76rem; margin: 2rem auto; padding: 0 1rem; color: #1c1c1c }
table { border-collapse: collapse; margin: 1rem 0 } img { max-width: 100% }
th, td { text-align: left; padding: .3rem 1rem .3rem 0; border-bottom: 1px solid #ddd; vertical-align: top }
pre { white-space: pre-wrap; background: #f5f5f5; padding: .7rem; font-size: 13px }
"""


class Page:
    """An HTML page that is built from top to bottom, and needs no other file."""

    def __init__(self, title: str) -> None:
        self._parts = [f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(title)}</title>']
        self._parts.append(f"<style>{_STYLE}</style>")
        self.text(title, "h1")

    def text(self, text: str, tag: str = "p") -> None:
        """Add text, in an element such as p, h2 or pre."""
        self._parts.append(f"<{tag}>{escape(text)}</{tag}>")

    def table(self, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """Add a table, with each cell formatted by `show`."""
        lines = ["".join(f"<th>{escape(name)}</th>" for name in header)]
        lines += ["".join(f"<td>{escape(show(cell))}</td>" for cell in row) for row in rows]
        self._parts.append(f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>")

    def figure(self, figure: Figure, description: str) -> None:
        """Add a figure, with `description` as its alternative text."""
        data = io.BytesIO()
        figure.savefig(data, format="png", dpi=100)
        self.image(data.getvalue(), description)

    def image(self, png: bytes, description: str) -> None:
        """Add a PNG, with `description` as its alternative text."""
        self._parts.append(
            f'<p><img alt="{escape(description)}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'
        )

    def write(self, path: Path) -> None:
        """Write the page, replacing any file at `path` only once it is whole."""
        with replacing(path) as partial:
            partial.write_text("\n".join(self._parts), encoding="utf-8")


def show(value: object) -> str:
    """Format a number, an estimate with its interval, or text."""
    if isinstance(value, dict):
        if not value["ci95"]:
            return show(value["value"])
        low, high = value["ci95"]
        return f"{show(value['value'])} ({show(low)} to {show(high)})"
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return "–" if value is None else str(value)


def text_table(rows: Sequence[Sequence[object]]) -> str:
    """Lay rows out in aligned columns, for a terminal."""
    cells = [[show(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells)
