"""Read chosen frames of a video, without holding or converting the rest."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import av
import numpy as np
import PIL.Image

from verifier_rl.configs.verifier import VerifierConfig
from verifier_rl.rewards.progress.shaping import evenly_spaced
from verifier_rl.rewards.scoring.evidence import Frame, as_shown
from verifier_rl.rewards.storage import replacing

VIDEO_SUFFIXES = (".mp4", ".gif", ".mov", ".webm", ".mkv", ".avi")
_WITHOUT_SEEKING = ("avi", "gif")
"""An AVI's frames carry no time of showing, and a GIF's each build on the one before."""


def shrink(frame: Frame | PIL.Image.Image) -> Frame:
    """RGB, and no larger than a verifier shows by default."""
    image = as_shown(frame if isinstance(frame, PIL.Image.Image) else PIL.Image.fromarray(frame))
    image.thumbnail((VerifierConfig.image_size,) * 2)
    return np.asarray(image)


def read_video(path: Path, count: int | None) -> tuple[list[int], Frame]:
    """Up to `count` frames that are evenly spaced in time, with the index that each would have at a steady rate."""
    video = Video(path)
    steps = evenly_spaced(len(video), count or len(video))
    return steps, np.stack(list(video.frames(video.shown_at(steps))))


def write_video(path: Path, frames: Iterable[Frame], rate: int) -> None:
    """Write RGB frames of one size as H.264."""
    with replacing(path) as partial, av.open(partial, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate)
        for index, frame in enumerate(frames):
            if index == 0:
                codec = stream.codec_context
                codec.height, codec.width = (side + side % 2 for side in frame.shape[:2])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())


class Video:
    """A video file, indexed without decoding it. One that was cut short is refused."""

    def __init__(self, path: Path) -> None:
        self._path = path
        times, keyframes, end = [], [], 0.0
        with self._opened() as (container, stream):
            for packet in container.demux():
                if (time := packet.dts if packet.pts is None else packet.pts) is None:
                    continue
                end = max(end, float((time + (packet.duration or 0)) * packet.time_base))
                if packet.stream is stream:
                    times += [] if packet.is_discard else [time]
                    keyframes += [time] if packet.is_keyframe else []
            if not times:
                raise ValueError(f"{path} is not a readable video: it has no frames")
            if _is_cut_short(path, container, stream, end, len(times)):
                raise ValueError(f"{path} is cut short: it ends after {end:.2f} s. Copy or record it again.")
        self._times, self._keyframes = sorted(times), sorted(keyframes)

    def __len__(self) -> int:
        return len(self._times)

    def shown_at(self, steps: Sequence[int]) -> list[int]:
        """The frame that a viewer shows at each of these steps, of `len(self)` equal steps of time."""
        if len(self) == 1:
            return [0] * len(steps)
        gaps = np.diff(self._times)
        rounding = min(gaps.mean(), float(np.median(gaps))) / 2
        return [bisect_right(self._times, self._times[0] + step * gaps.mean() + rounding) - 1 for step in steps]

    def frames(self, indices: Sequence[int]) -> Iterator[Frame]:
        """The frames at these indices, which must not decrease: upright, RGB, and shrunk as `shrink` does."""
        if indices[-1] >= len(self):
            raise ValueError(f"{self._path} ends before frame {indices[-1]}")
        wanted = {self._times[index] for index in indices}
        with self._opened() as (container, stream):
            stream.codec_context.thread_type = "AUTO"
            seeks = container.format.name not in _WITHOUT_SEEKING
            decoded, reached = self._decode(container, stream, wanted if seeks else None), -1
            for index in indices:
                keyframe = self._keyframes[max(0, bisect_right(self._keyframes, self._times[index]) - 1)]
                if seeks and keyframe > self._times[min(reached + 1, index)]:
                    container.seek(keyframe, stream=stream)
                    decoded = self._decode(container, stream, wanted)
                if index != reached:
                    reached, frame = next(((at, frame) for at, frame in decoded if at >= index), (-1, None))
                    if frame is None or reached != index:
                        raise ValueError(f"{self._path} is damaged: frame {index} cannot be decoded")
                    picture = _as_picture(frame)
                yield picture

    def _decode(
        self, container: av.container.InputContainer, stream: av.VideoStream, wanted: set[int] | None
    ) -> Iterator[tuple[int, av.VideoFrame]]:
        """Frames with their indices. Given the `wanted` times, H.264 skips those that no wanted frame builds on."""
        if wanted is None:
            yield from enumerate(container.decode(stream))
            return
        for packet in container.demux(stream):
            if stream.codec_context.name == "h264":
                stream.codec_context.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
            for frame in stream.decode(packet):
                yield bisect_right(self._times, frame.pts or 0) - 1, frame

    @contextmanager
    def _opened(self) -> Iterator[tuple[av.container.InputContainer, av.VideoStream]]:
        """An absolute path is never taken for a URL."""
        try:
            with av.open(str(self._path.resolve())) as container:
                if not container.streams.video:
                    raise ValueError(f"{self._path} is not a readable video: it has no picture")
                yield container, container.streams.video[0]
        except av.FFmpegError as error:
            raise ValueError(f"{self._path} is not a readable video: {error.strerror}") from error


def _is_cut_short(
    path: Path, container: av.container.InputContainer, stream: av.VideoStream, end: float, count: int
) -> bool:
    """Whether the data stops before the end that the file states. `end` is in seconds."""
    if container.format.name == "gif":
        return not path.read_bytes().rstrip(b"\0\r\n").endswith(b"\0;")
    stated = (container.duration or 0) / av.time_base
    if container.format.name == "avi":  # FFmpeg guesses its duration from the file's size.
        stated = float(stream.frames * (stream.time_base or 0))
    return end + 2 * end / count < 0.99 * stated


def _as_picture(frame: av.VideoFrame) -> Frame:
    scale = min(1, VerifierConfig.image_size / max(frame.width, frame.height))
    width, height = (max(1, round(side * scale)) for side in (frame.width, frame.height))
    pixels = frame.to_ndarray(width=width, height=height, format="rgb24", interpolation="AREA")
    return np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)), np.uint8)
