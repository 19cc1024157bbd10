"""The commands that read users' data: videos, fitting and auditing."""

import tempfile
from pathlib import Path

import av
import gymnasium as gym
import numpy as np

from verifier_rl.configs.bench import BenchConfig
from verifier_rl.configs.fit import FIT_FRAMES, AuditConfig, FitConfig
from verifier_rl.experiments.audit import audit_verifier
from verifier_rl.experiments.bench.timing import Measurements, noise_frames, seconds
from verifier_rl.rewards.data.video import read_video, write_video
from verifier_rl.rewards.verifier import Verifier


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
