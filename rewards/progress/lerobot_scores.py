"""Write each frame's progress beside a LeRobot data set, as a score that its reward-weighted training reads."""

import json
import shutil
from collections.abc import Sequence
from itertools import accumulate, batched
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
from tqdm import tqdm

from verifier_rl.rewards.data.lerobot import Episode, LeRobotData, task_of
from verifier_rl.rewards.errors import VerifierError
from verifier_rl.rewards.progress.framewise import framewise_backend
from verifier_rl.rewards.progress.shaping import evenly_spaced
from verifier_rl.rewards.scoring.evidence import Floats, digest
from verifier_rl.rewards.storage import replacing
from verifier_rl.rewards.verifier import Verifier

SIGNAL = "progress"
_INFO = b"lerobot.scores.info"
_COLUMNS = [(name, pyarrow.int64()) for name in ("index", "episode_index", "frame_index")]
_FRAMES_AT_ONCE = 64


def write_progress(
    root: Path,
    verifier: Verifier,
    name: str,
    frames: int,
    task: str | None = None,
    cameras: Sequence[str] = (),
    repo_id: str | None = None,
) -> Path:
    """Write `scores/NAME.parquet` in the data set, and return its path. The same call resumes after a stop.

    A fitted verifier scores every frame. Any other scores `frames` of each episode, joined by straight lines.
    LeRobot reads the score only under this `repo_id`, by default the last two names of `root`.
    """
    if Path(name).name != name or name.startswith("."):
        raise ValueError(f"A score's name must be a plain file name, not {name!r}")
    data, path = LeRobotData(root, cameras or verifier.cameras), root / "scores" / f"{name}.parquet"
    schema = _schema(data, verifier, frames, task, repo_id or "/".join(root.resolve().parts[-2:]))
    if path.exists():
        if (pyarrow.parquet.read_schema(path).metadata or {}).get(_INFO) != schema.metadata[_INFO]:
            raise ValueError(f"{path} holds scores of another verifier, or of other data. Choose another --name.")
        return path
    parts = path.with_name(f".{name}-{digest((schema.metadata[_INFO].decode(),)) % 16**8:08x}")
    for episode in tqdm(data.episodes, desc="Scoring", unit="episode"):
        if not (part := parts / f"{episode['episode_index']}.npy").exists():
            progress = _progress(data, episode, verifier, frames, task or task_of(episode))
            with replacing(part) as partial, partial.open("wb") as file:
                np.save(file, progress.astype(np.float32))
    starts = accumulate((episode["length"] for episode in data.episodes), initial=0)
    with replacing(path) as partial, pyarrow.parquet.ParquetWriter(partial, schema) as writer:
        for episode, start in zip(data.episodes, starts, strict=False):
            index, steps = episode["episode_index"], np.arange(episode["length"])
            rows = episode.get("dataset_from_index", start) + steps
            writer.write_table(
                pyarrow.table([rows, 0 * steps + index, steps, np.load(parts / f"{index}.npy")], schema=schema)
            )
    shutil.rmtree(parts)
    return path


def _progress(data: LeRobotData, episode: Episode, verifier: Verifier, frames: int, task: str) -> Floats:
    every_step = range(episode["length"])
    try:
        if framewise_backend(verifier):
            batches = batched(data.frames(episode, every_step), _FRAMES_AT_ONCE, strict=False)
            return np.concatenate([verifier.progress(task, batch) for batch in batches])
        steps = evenly_spaced(len(every_step), frames)
        return np.interp(every_step, steps, verifier.progress(task, list(data.frames(episode, steps))))
    except VerifierError as error:
        raise VerifierError(f"{data.root}, episode {episode['episode_index']}: {error}") from error


def _schema(data: LeRobotData, verifier: Verifier, frames: int, task: str | None, repo_id: str) -> pyarrow.Schema:
    """With the metadata that `lerobot.datasets.scores` and `RABCWeights` read."""
    lengths, config = [episode["length"] for episode in data.episodes], verifier.config
    signal = {"description": "Progress in the task, from verifier-rl", "greater_is_better": True, "bounds": [0, 1]}
    asked = verifier.rubric, config.granularity, config.repeats, config.analysis, config.discrete, config.image_size
    info = {
        "signals": {SIGNAL: signal},
        "verifier": verifier.backend.identity,
        "inputs": f"{digest((repr((asked, frames, task, data.cameras, lengths, repo_id)),)):032x}",
    }
    totals = {"repo_id": repo_id, "revision": None, "total_episodes": len(lengths), "total_frames": sum(lengths)}
    metadata = {
        b"lerobot.scores.format": b"lerobot.scores",
        b"lerobot.scores.schema_version": b"1",
        b"lerobot.scores.dataset": json.dumps(totals).encode(),
        _INFO: json.dumps(info, sort_keys=True).encode(),
    }
    return pyarrow.schema([*_COLUMNS, (SIGNAL, pyarrow.float32())], metadata)
