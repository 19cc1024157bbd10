"""Write each frame's progress beside a LeRobot data set, as a score that its reward-weighted training reads."""

import json
import shutil
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import accumulate, batched, repeat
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
    left = [episode for episode in data.episodes if not (parts / f"{episode['episode_index']}.npy").exists()]
    with closing(_curves(data, left, verifier, frames, task)) as curves:
        total = len(data.episodes)
        for index, curve in tqdm(curves, "Scoring", total, unit="episode", initial=total - len(left)):
            with replacing(parts / f"{index}.npy") as partial, partial.open("wb") as file:
                np.save(file, curve.astype(np.float32))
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


def _curves(
    data: LeRobotData, episodes: Sequence[Episode], verifier: Verifier, frames: int, task: str | None
) -> Generator[tuple[int, Floats]]:
    """Each episode's index and its progress at every step. The next frames are decoded while these are scored."""
    framewise = framewise_backend(verifier) is not None

    def scored_steps(episode: Episode) -> list[int]:
        return evenly_spaced(episode["length"], episode["length"] if framewise else frames)

    size = _FRAMES_AT_ONCE if framewise else frames
    batches = (
        x for episode in episodes for x in batched(data.frames(episode, scored_steps(episode)), size, strict=False)
    )
    with ThreadPoolExecutor(1) as decoder:
        decoded = decoder.map(next, repeat(batches), repeat(()), buffersize=1)
        for episode in episodes:
            steps, scores = scored_steps(episode), list[float]()
            try:
                while len(scores) < len(steps):
                    scores += verifier.progress(task or task_of(episode), next(decoded))
            except VerifierError as error:
                raise VerifierError(f"{data.root}, episode {episode['episode_index']}: {error}") from error
            yield episode["episode_index"], np.interp(range(episode["length"]), steps, scores)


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
