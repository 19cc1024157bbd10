"""Read a LeRobot data set on disk, in its 2.x or 3.x layout, without the lerobot package."""

import io
import json
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import pyarrow.dataset

from verifier_rl.configs.checks import check_choice
from verifier_rl.rewards.data.video import frames_at, shrink
from verifier_rl.rewards.progress.shaping import evenly_spaced
from verifier_rl.rewards.rollouts import Rollout
from verifier_rl.rewards.scoring.evidence import Frame

_SUCCESS = ("next.success", "success", "is_success")


def is_lerobot(path: Path) -> bool:
    """Whether the folder is a LeRobot data set."""
    return (path / "meta" / "info.json").is_file()


def read_lerobot(root: Path, count: int | None, camera: str | None) -> Iterator[Rollout]:
    """Each episode, with at most `count` frames. `camera` defaults to the first that is not on the wrist."""
    try:
        yield from _episodes(root, count, camera)
    except (KeyError, json.JSONDecodeError, pyarrow.ArrowException) as error:
        raise ValueError(f"{root} is not a whole LeRobot data set: {error!r}") from error


def _episodes(root: Path, count: int | None, camera: str | None) -> Iterator[Rollout]:
    info = json.loads((root / "meta" / "info.json").read_text(encoding="utf-8"))
    cameras = [name for name, feature in info["features"].items() if feature["dtype"] in ("video", "image")]
    if not cameras:
        raise ValueError(f"{root} has no camera among its features")
    camera = camera or min(cameras, key=lambda name: "wrist" in name or "hand" in name)
    check_choice("camera", camera, cameras)
    data = pyarrow.dataset.dataset(sorted((root / "data").rglob("*.parquet")))
    successes: dict[int, bool] = {}
    if flag := next((name for name in _SUCCESS if name in info["features"]), None):
        for row in data.to_table(["episode_index", flag]).to_pylist():
            successes[row["episode_index"]] = successes.get(row["episode_index"], False) or bool(np.any(row[flag]))

    in_video = info["features"][camera]["dtype"] == "video"
    for file, group in groupby(_episode_list(root), lambda x: _video_file(root, info, camera, x) if in_video else None):
        episodes = [(episode, evenly_spaced(episode["length"], count or episode["length"])) for episode in group]
        starts = [round(episode.get(f"videos/{camera}/from_timestamp", 0) * info["fps"]) for episode, _ in episodes]
        wanted = [start + step for start, (_, steps) in zip(starts, episodes, strict=True) for step in steps]
        decoded = frames_at(file, wanted) if file else {}
        for start, (episode, steps) in zip(starts, episodes, strict=True):
            index = episode["episode_index"]
            frames = [decoded[start + step] for step in steps] if file else _stored_images(data, camera, index, steps)
            task = " ".join(episode["tasks"])
            yield Rollout(task, np.stack(frames), successes.get(index), steps, name=f"{root}, episode {index}")


def _episode_list(root: Path) -> list[dict[str, Any]]:
    if (legacy := root / "meta" / "episodes.jsonl").is_file():
        return [json.loads(line) for line in legacy.read_text(encoding="utf-8").split("\n") if line.strip()]
    table = pyarrow.dataset.dataset(root / "meta" / "episodes")
    return list(table.to_table([name for name in table.schema.names if not name.startswith("stats/")]).to_pylist())


def _video_file(root: Path, info: dict[str, Any], camera: str, episode: dict[str, Any]) -> Path:
    index = episode["episode_index"]
    fields = {name: episode.get(f"videos/{camera}/{name}") for name in ("chunk_index", "file_index")}
    name: str = info["video_path"].format(
        video_key=camera, episode_index=index, episode_chunk=index // info["chunks_size"], **fields
    )
    return root / name


def _stored_images(data: pyarrow.dataset.Dataset, camera: str, episode: int, steps: list[int]) -> list[Frame]:
    column = pyarrow.dataset.field
    rows = data.to_table(
        [camera, "frame_index"], (column("episode_index") == episode) & column("frame_index").isin(steps)
    )
    return [shrink(PIL.Image.open(io.BytesIO(row[camera]["bytes"]))) for row in rows.sort_by("frame_index").to_pylist()]
