"""What a verifier is shown: text and images, as immutable values that compare by content."""

import hashlib
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Self

import numpy as np
import PIL.Image
import PIL.ImageOps
from numpy.typing import NDArray

from verifier_rl.rewards.scoring.conversation import Message, is_conversation, shown

type Frame = NDArray[np.uint8]
type Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Image:
    """RGB pixels."""

    data: bytes = field(repr=False)
    width: int
    height: int

    @classmethod
    def of(cls, image: PIL.Image.Image) -> Self:
        """The pixels of an RGB image."""
        return cls(image.tobytes(), *image.size)

    def pil(self) -> PIL.Image.Image:
        """The same pixels as a PIL image."""
        return PIL.Image.frombytes("RGB", (self.width, self.height), self.data)


type Part = str | Image
type Content = tuple[Part, ...]
type Evidence = str | Frame | PIL.Image.Image | Sequence[str | Frame | PIL.Image.Image] | Message | Sequence[Message]


def as_content(value: object, name: str, image_size: int) -> Content:
    """Read a string, an image, a list or stack of those, or chat messages."""
    if is_conversation(messages := [value] if isinstance(value, Mapping) else value):
        value = shown(messages, "user" if name == "task" else "assistant")
    several = isinstance(value, list | tuple) or getattr(value, "ndim", None) == 4
    parts = value if several and isinstance(value, Iterable) else [value]
    return tuple(_as_part(part, name, image_size) for part in parts)


def as_contents(values: object, name: str, image_size: int) -> list[Content]:
    """Read the candidates of a group or the steps of an attempt."""
    one_image = isinstance(values, np.ndarray) and values.ndim == 3 and values.shape[-1] in (1, 3, 4)
    if isinstance(values, str | bytes | dict | set) or one_image or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list, not a single {type(values).__name__}")
    contents = [as_content(value, f"{name}[{index}]", image_size) for index, value in enumerate(values)]
    if not contents:
        raise ValueError(f"{name} is empty")
    return contents


def as_shown(image: PIL.Image.Image) -> PIL.Image.Image:
    """An RGB copy as a viewer shows it: upright, in 8 bits, and with white behind what is transparent."""
    image = PIL.ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        image = PIL.Image.fromarray((np.asarray(image).clip(0, 65_535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def side_by_side(views: Sequence[Frame]) -> Frame:
    """Several cameras' RGB views of one moment as one frame, each at the size of the first."""
    if len(views) == 1:
        return views[0]
    size = views[0].shape[1::-1]
    return np.hstack([np.asarray(PIL.Image.fromarray(view).resize(size)) for view in views])


def has_image(content: Content) -> bool:
    """Whether any part is an image."""
    return any(isinstance(part, Image) for part in content)


def digest(*contents: Content) -> int:
    """A hash of the content that is the same in every process."""
    state = hashlib.blake2b(digest_size=16)
    for content in contents:
        for part in content:
            state.update(_serialised(part))
        state.update(b";")
    return int.from_bytes(state.digest())


def digests(contents: Iterable[Content]) -> Iterator[int]:
    """The `digest` of each. The start that one shares with the one before, as a curve's prompts do, is hashed once."""
    previous: Content = ()
    states = [hashlib.blake2b(digest_size=16)]
    for content in contents:
        shared = sum(1 for _ in takewhile(bool, map(operator.eq, previous, content, strict=False)))
        del states[shared + 1 :]
        for part in content[shared:]:
            states.append(states[-1].copy())
            states[-1].update(_serialised(part))
        previous, whole = content, states[-1].copy()
        whole.update(b";")
        yield int.from_bytes(whole.digest())


def _serialised(part: Part) -> bytes:
    kind, data = ("text", part.encode()) if isinstance(part, str) else (part.width, part.data)
    return f"{kind}:{len(data)}:".encode() + data


def _as_part(value: object, name: str, image_size: int) -> Part:
    if isinstance(value, str):
        return value.encode(errors="replace").decode()  # A lone surrogate would stop the tokenizer.
    if isinstance(value, Image):
        value = value.pil()
    elif not isinstance(value, PIL.Image.Image):
        if not hasattr(value, "__array__"):
            raise TypeError(f"{name} must be text or an image, not {type(value).__name__}")
        pixels = np.asarray(value)
        if pixels.ndim == 3 and pixels.shape[-1] == 1:
            pixels = pixels[..., 0]
        if pixels.dtype != np.uint8 or not pixels.size or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)):
            raise ValueError(f"{name} must be uint8 of shape [height, width, 3], not {pixels.dtype} {pixels.shape}")
        if pixels.shape[2:] == (3,) and max(pixels.shape[:2]) <= image_size:
            return Image(pixels.tobytes(), pixels.shape[1], pixels.shape[0])
        value = PIL.Image.fromarray(pixels)
    image = as_shown(value)
    image.thumbnail((image_size, image_size))
    return Image.of(image)
