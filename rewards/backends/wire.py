"""Queries and images as JSON, between `verifier-rl serve` and its clients."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass

import PIL.Image

from verifier_rl.rewards.scoring.evidence import Image, Part, as_shown
from verifier_rl.rewards.scoring.prompts import Kind, Query

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_MOST_PIXELS = 40_000_000


@dataclass
class WireImage:
    """A PNG, JPEG, WebP or GIF file, in base64 or as a data URL."""

    image: str

    @classmethod
    def of(cls, image: Image) -> WireImage:
        """As a PNG file."""
        image.pil().save(data := io.BytesIO(), "PNG", compress_level=1)
        return cls(base64.b64encode(data.getvalue()).decode())

    def decoded(self, size: int) -> PIL.Image.Image:
        """Shrunk to `size`. A URL or a path is refused, and never opened."""
        text = self.image.partition(",")[2] if self.image.startswith("data:") else self.image
        try:
            image = PIL.Image.open(io.BytesIO(base64.b64decode(text, validate=True)), formats=_FORMATS)
            if image.width * image.height > _MOST_PIXELS:
                raise ValueError(f"it has over {_MOST_PIXELS:,} pixels")
            shown = as_shown(image)
        except (ValueError, OSError, PIL.Image.DecompressionBombError) as error:
            raise ValueError(f"An image must be a {', '.join(_FORMATS)} file in base64: {error}") from None
        shown.thumbnail((size, size))
        return shown


@dataclass
class WireQuery:
    """A `Query`, with an index into the batch's parts for each text and image."""

    kind: Kind
    task: list[int]
    items: list[list[int]]
    guidance: str
    criterion: str
    levels: int
    sample: int | None
    analysis: str


@dataclass
class WireBatch:
    """Queries that hold what they share only once."""

    parts: list[str | WireImage]
    queries: list[WireQuery]

    @classmethod
    def of(cls, queries: Sequence[Query]) -> WireBatch:
        """The batch for these queries."""
        indices: dict[Part, int] = {}
        packed = []
        for query in queries:
            task, *items = ([indices.setdefault(x, len(indices)) for x in each] for each in (query.task, *query.items))
            rest = query.guidance, query.criterion, query.levels, query.sample, query.analysis
            packed.append(WireQuery(query.kind, task, items, *rest))
        return cls([part if isinstance(part, str) else WireImage.of(part) for part in indices], packed)

    def unpacked(self, image_size: int) -> list[Query]:
        """The queries again. Raises `ValueError` for any that no client of ours would send."""
        parts = [x if isinstance(x, str) else Image.of(x.decoded(image_size)) for x in self.parts]
        queries = []
        for query in self.queries:
            contents = query.task, *query.items
            count = {"score": 1, "compare": 2}.get(query.kind, max(1, len(query.items)))
            in_range = all(0 <= index < len(parts) for content in contents for index in content)
            if not in_range or len(query.items) != count or not 2 <= query.levels <= 20:
                raise ValueError("A query names a part that is not there, or has the wrong number of items or levels")
            task, *items = (tuple(parts[index] for index in content) for content in contents)
            rest = query.guidance, query.criterion, query.levels, query.sample, query.analysis
            queries.append(Query(query.kind, task, tuple(items), *rest))
        return queries
