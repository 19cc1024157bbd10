"""Read evenly spaced frames of a video, without holding the rest."""

import subprocess
import tempfile
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import PIL.Image

from verifier_rl.configs.verifier import VerifierConfig
from verifier_rl.rewards.progress.shaping import evenly_spaced
from verifier_rl.rewards.scoring.evidence import Frame

VIDEO_SUFFIXES = (".mp4", ".gif", ".mov", ".webm", ".mkv", ".avi")
_EVERY_FRAME = ("-fps_mode", "passthrough")
"""Each stored frame once, whatever its duration."""


def shrink(frame: Frame | PIL.Image.Image) -> Frame:
    """RGB, and no larger than a verifier shows by default."""
    image = (frame if isinstance(frame, PIL.Image.Image) else PIL.Image.fromarray(frame)).convert("RGB")
    image.thumbnail((VerifierConfig.image_size,) * 2)
    return np.asarray(image)


def read_video(path: Path, count: int | None) -> tuple[list[int], Frame]:
    """The indices of up to `count` evenly spaced frames, and those frames."""
    # Containers misstate their length, so each frame is decoded, to one byte.
    counting = ["-vf", "scale=1:1:flags=neighbor", "-pix_fmt", "gray", "-f", "rawvideo", "-"]
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-nostdin", "-i", str(path.resolve()), *_EVERY_FRAME, *counting]
    done = subprocess.run(command, capture_output=True)
    with _naming(path):
        if done.returncode or not (length := len(done.stdout)):
            raise RuntimeError(done.stderr.decode(errors="replace"))
    steps = evenly_spaced(length, count or length)
    return steps, np.stack(list(frames_at(path, steps).values()))


def frames_at(path: Path, indices: Collection[int]) -> dict[int, Frame]:
    """The frames at these indices.

    ffmpeg drops the others, since turning a frame into RGB costs more than decoding it.
    """
    wanted = sorted(set(indices))
    with _naming(path), tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "filter")
        script.write_text(f"select='{_is_among(wanted)}'")
        frames = _decode(path, "-/vf", str(script), "-frames:v", str(len(wanted)))
        found = [shrink(PIL.Image.frombytes("RGB", size, data)) for size, data in frames]
    if len(found) < len(wanted):
        raise ValueError(f"{path} ends before frame {wanted[-1]}")
    return dict(zip(wanted, found, strict=True))


def _is_among(indices: list[int]) -> str:
    """A binary search for the frame's number, as an ffmpeg expression."""
    if indices[-1] - indices[0] == len(indices) - 1:
        return f"between(n,{indices[0]},{indices[-1]})"
    half = len(indices) // 2
    return f"if(lt(n,{indices[half]}),{_is_among(indices[:half])},{_is_among(indices[half:])})"


def _decode(path: Path, *options: str) -> Iterator[tuple[tuple[int, int], bytes]]:
    """An absolute path is never taken for an option or a URL."""
    with closing(imageio_ffmpeg.read_frames(str(path.resolve()), output_params=[*_EVERY_FRAME, *options])) as stream:
        size = next(stream)["size"]
        yield from ((size, data) for data in stream)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        raise ValueError(f"{path} is not a readable video: {str(error).strip().splitlines()[-1]}") from error
