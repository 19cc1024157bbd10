"""Read a LeRobot data set on disk, in its 2.x or 3.x layout, without the lerobot package."""

import io
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import pyarrow.dataset

from verifier_rl.configs.checks import check_choice
from verifier_rl.rewards.data.file_names import short_name
from verifier_rl.rewards.data.video import Video, shrink
from verifier_rl.rewards.progress.outcomes import goal_index
from verifier_rl.rewards.progress.shaping import evenly_spaced
from verifier_rl.rewards.rollouts import Rollout
from verifier_rl.rewards.scoring.evidence import Frame, side_by_side

type Episode = dict[str, Any]
"""An episode's row of the data set's metadata."""

_SUCCESS = ("next.success", "success", "is_success")


def is_lerobot(path: Path) -> bool:
    """Whether the folder is a LeRobot data set."""
    return (path / "meta" / "info.json").is_file()


class LeRobotData:
    """A data set, seen through some of its cameras: by default, the first that is not on the wrist."""

    def __init__(self, root: Path, cameras: Sequence[str] = ()) -> None:
        self.root = root
        with self._naming_damage():
            self._info = json.loads((root / "meta" / "info.json").read_text(encoding="utf-8"))
            if (storage := self._info.get("storage_format") or "lerobot") != "lerobot":
                raise ValueError(f"{root} is stored as {storage!r}. Convert it to LeRobot's default format.")
            self.cameras = self._choose(cameras)
            self.episodes = _episode_list(root)
            self._data = pyarrow.dataset.dataset(sorted((root / "data").rglob("*.parquet")))
        self._videos: dict[str, tuple[Path, Video]] = {}
        """Each camera's last file. Consecutive episodes share one."""

    def rollouts(self, count: int | None) -> Iterator[Rollout]:
        """Each episode, with at most `count` frames."""
        outcomes = self._outcomes()
        for episode in self.episodes:
            index, steps = episode["episode_index"], evenly_spaced(episode["length"], count or episode["length"])
            success, goal_step = outcomes.get(index, (None, None))
            frames, name = np.stack(list(self.frames(episode, steps))), f"{self.root}, episode {index}"
            yield Rollout(
                task_of(episode), frames, success, steps, name=name, goal_step=goal_step, cameras=self.cameras
            )

    def frames(self, episode: Episode, steps: Sequence[int]) -> Iterator[Frame]:
        """The episode's frames at these steps, one at a time."""
        with self._naming_damage():
            yield from map(side_by_side, zip(*(self._views(episode, x, steps) for x in self.cameras), strict=True))

    def _choose(self, wanted: Sequence[str]) -> tuple[str, ...]:
        pictures = {name: x for name, x in self._info["features"].items() if x["dtype"] in ("video", "image")}
        cameras = [name for name, feature in pictures.items() if not _is_depth_map(feature)]
        if not cameras:
            raise ValueError(f"{self.root} has no colour camera among its features")
        by_short_name = {short_name(name): name for name in pictures}
        chosen = [name if name in pictures else by_short_name.get(short_name(name), name) for name in wanted]
        for name in chosen:
            if name in pictures and name not in cameras:
                raise ValueError(f"{name} of {self.root} is a depth map. A verifier needs one of {', '.join(cameras)}.")
            check_choice("camera", name, cameras)
        return tuple(chosen or [min(cameras, key=lambda name: "wrist" in name or "hand" in name)])

    def _outcomes(self) -> dict[int, tuple[bool, int | None]]:
        """Each episode's success, and the step from which its flag is set."""
        if (name := next((name for name in _SUCCESS if name in self._info["features"]), None)) is None:
            return {}
        with self._naming_damage():
            table = self._data.to_table(["episode_index", name], use_threads=False)
        flags: dict[int, list[bool]] = {}
        for index, flag in zip(*table.to_pydict().values(), strict=True):
            flags.setdefault(index, []).append(any(flag) if isinstance(flag, list) else bool(flag))
        return {index: (any(each), goal_index(each)) for index, each in flags.items()}

    def _views(self, episode: Episode, camera: str, steps: Sequence[int]) -> Iterator[Frame]:
        index = episode["episode_index"]
        if self._info["features"][camera]["dtype"] == "image":
            column = pyarrow.dataset.field
            wanted = (column("episode_index") == index) & column("frame_index").isin(steps)
            rows = self._data.to_table([camera, "frame_index"], wanted).sort_by("frame_index").to_pylist()
            return (shrink(PIL.Image.open(io.BytesIO(row[camera]["bytes"]))) for row in rows)
        fields = {name: episode.get(f"videos/{camera}/{name}") for name in ("chunk_index", "file_index")}
        path = self.root / self._info["video_path"].format(
            video_key=camera, episode_index=index, episode_chunk=index // self._info["chunks_size"], **fields
        )
        if camera not in self._videos or self._videos[camera][0] != path:
            self._videos[camera] = path, Video(path)
        start = round(episode.get(f"videos/{camera}/from_timestamp", 0) * self._info["fps"])
        return self._videos[camera][1].frames([start + step for step in steps])

    @contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except (KeyError, json.JSONDecodeError, pyarrow.ArrowException) as error:
            raise ValueError(f"{self.root} is not a whole LeRobot data set: {error!r}") from error


def task_of(episode: Episode) -> str:
    """The episode's instruction."""
    return " ".join(episode["tasks"])


def _is_depth_map(feature: dict[str, Any]) -> bool:
    notes = (feature.get("info") or {}) | (feature.get("video_info") or {})
    return bool(notes.get("is_depth_map") or notes.get("video.is_depth_map"))


def _episode_list(root: Path) -> list[Episode]:
    if (legacy := root / "meta" / "episodes.jsonl").is_file():
        return [json.loads(line) for line in legacy.read_text(encoding="utf-8").split("\n") if line.strip()]
    table = pyarrow.dataset.dataset(root / "meta" / "episodes")
    return list(table.to_table([name for name in table.schema.names if not name.startswith("stats/")]).to_pylist())
