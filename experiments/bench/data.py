"""The commands that read users' data: videos, LeRobot data sets, fitting and auditing."""

import json
import shutil
import tempfile
from itertools import islice
from pathlib import Path

import av
import gymnasium as gym
import numpy as np

from verifier_rl.configs.bench import BenchConfig
from verifier_rl.configs.fit import FIT_FRAMES, PIXELS, AuditConfig, FitConfig
from verifier_rl.experiments.audit import audit_verifier
from verifier_rl.experiments.bench.timing import Measurements, noise_frames, peak_mb, seconds
from verifier_rl.rewards.data.lerobot import LeRobotData
from verifier_rl.rewards.data.video import read_video, write_video
from verifier_rl.rewards.progress.lerobot_scores import write_progress
from verifier_rl.rewards.verifier import Verifier

_EPISODE_FRAMES, _FPS = 30, 30


def video(config: BenchConfig) -> Measurements:
    """Evenly spaced frames of ten seconds of 1080p H.264. The baseline decodes every frame to RGB, once."""
    picture = noise_frames(1, 120)[0].repeat(16, 0).repeat(16, 1)[:1080]

    def decode_all(path: Path) -> None:
        with av.open(path) as container:
            container.streams.video[0].thread_type = "AUTO"
            for frame in container.decode(video=0):
                frame.to_ndarray(format="rgb24")

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "video.mp4")
        write_video(path, (np.roll(picture, 3 * frame, axis=1) for frame in range(300)), 30)
        ours, baseline = seconds(read_video, path, config.frames), seconds(decode_all, path)
    return {"ratio": baseline / ours, "seconds": ours, "baseline_seconds": baseline}


def lerobot(config: BenchConfig) -> Measurements:
    """`relabel` on 100 and on 1,000 episodes at 640 × 480. The verifier reads raw pixels, so that our time shows."""
    from verifier_rl.trainers.fit import fit_verifier

    def decode_all(data: LeRobotData) -> None:
        for episode in data.episodes:
            for _ in data.frames(episode, range(episode["length"])):
                pass

    result: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as folder:
        few, many = (_lerobot_data(Path(folder, str(count)), count) for count in (100, 1000))
        fit_verifier(islice(few.rollouts(FIT_FRAMES), 4), PIXELS, Path(folder, "verifier"))
        verifier = Verifier(Path(folder, "verifier"))
        for data in (few, many):
            result[f"seconds_for_{len(data.episodes)}"] = seconds(write_progress, data.root, verifier, "bench", 10)
            result[f"peak_mb_for_{len(data.episodes)}"] = peak_mb()
        return {**result, "share_of_decoding": seconds(decode_all, few) / result["seconds_for_100"]}


def fit(config: BenchConfig) -> Measurements:
    """Fit on 10 and on 40 scripted Fetch rollouts, and audit on as many. The times include loading the model."""
    from verifier_rl.trainers.fit import fit_verifier
    from verifier_rl.wrappers.scripted import scripted_rollouts

    with gym.make("verifier_rl/Fetch-v0", image_size=FitConfig.image_size) as env:
        rollouts = scripted_rollouts(env, 40, 0, FIT_FRAMES)

    def audit(folder: str, count: int) -> None:
        audit_verifier(Verifier(folder, dtype=config.dtype), rollouts[:count], Path(folder, "audit"), AuditConfig())

    result: Measurements = {}
    for count in (10, 40):
        with tempfile.TemporaryDirectory() as folder:
            arguments = rollouts[:count], config.vision_model, folder, FitConfig(dtype=config.dtype)
            result[f"fit_seconds_for_{count}"] = seconds(fit_verifier, *arguments)
            result[f"audit_seconds_for_{count}"] = seconds(audit, folder, count)
    return result


def _lerobot_data(root: Path, episodes: int) -> LeRobotData:
    """Copies of one episode, in LeRobot's 2.x layout."""
    picture = noise_frames(1, 40)[0].repeat(16, 0).repeat(16, 1)[:480]
    write_video(root / "0.mp4", (np.roll(picture, 3 * frame, axis=1) for frame in range(_EPISODE_FRAMES)), _FPS)
    for index in range(1, episodes):
        shutil.copy(root / "0.mp4", root / f"{index}.mp4")
    info = {"fps": _FPS, "chunks_size": 1, "video_path": "{episode_index}.mp4", "features": {"top": {"dtype": "video"}}}
    rows = [{"episode_index": index, "tasks": ["slide"], "length": _EPISODE_FRAMES} for index in range(episodes)]
    (root / "meta").mkdir()
    (root / "meta/info.json").write_text(json.dumps(info))
    (root / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return LeRobotData(root)
