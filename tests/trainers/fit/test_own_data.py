"""Fitting on a user's own cameras, wordings and files."""

import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces

from verifier_rl import (
    ProgressReward,
    Rollout,
    UnknownTaskError,
    Verifier,
    VerifierError,
    fit_verifier,
    record_demonstrations,
)
from verifier_rl.configs.fit import FitConfig
from verifier_rl.experiments.cli import main

from support import tiny
from support.fakes import Corridor

SMALL = FitConfig(image_size=32)


class TwoCameras(Corridor):
    """The wrist's view brightens, and the front's darkens."""

    def __init__(self):
        super().__init__(7)
        self.observation_space = spaces.Dict(
            dict.fromkeys(("front", "wrist"), spaces.Box(0, 255, (32, 32, 3), np.uint8))
        )

    def _observe(self):
        wrist = np.full((32, 32, 3), 30 * self.time, np.uint8)
        return {"front": 210 - wrist, "wrist": wrist}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    record_demonstrations(TwoCameras(), lambda _: np.zeros(1), folder, 3, cameras=["front", "wrist"])
    return folder


@pytest.mark.parametrize("cameras", [["wrist"], ["wrist", "front"]])
def test_the_fitted_cameras_are_the_ones_that_are_scored(recorded, tmp_path, cameras, capsys):
    fit_verifier(recorded, tiny.save("qwen3_vl", tmp_path / "base"), tmp_path / "fitted", SMALL, cameras=cameras)
    verifier = Verifier(tmp_path / "fitted")
    env = ProgressReward(TwoCameras(), verifier)
    observations = [env.reset()[0]]
    for _ in range(7):
        observation, *_, info = env.step(np.zeros(1))
        observations.append(observation)
    curve = info["verifier_rl"].episode.relabel().curve
    assert curve[-1] - curve[0] > 0.6
    assert verifier.progress("walk", [[x[name] for name in cameras] for x in observations]) == pytest.approx(curve)
    main(["progress", str(recorded / "episode-000000.npz"), "--model", str(tmp_path / "fitted")])
    assert f"{curve[-1]:.6f}"[:5] in capsys.readouterr().out
    with pytest.raises(ValueError, match="fitted on the view of wrist"):
        verifier.progress("walk", [[observation["front"]] * (3 - len(cameras))])


def test_several_wordings_share_a_head(recorded, tmp_path):
    fit_verifier(str(recorded), "pixels", tmp_path, FitConfig(image_size=32, wordings=("Go on.", "advance")))
    verifier, frames = Verifier(tmp_path), np.load(recorded / "episode-000000.npz")["frames"]
    assert (
        verifier.progress("go on", frames) == verifier.progress("advance", frames) == verifier.progress("walk", frames)
    )
    with pytest.raises(UnknownTaskError):
        verifier.progress("fly", frames)


def test_a_replaced_base_model_is_refused_and_another_precision_is_not(recorded, tmp_path):
    base = tiny.save("qwen3_vl", tmp_path / "base")
    fit_verifier(recorded, base, tmp_path / "fitted", SMALL)
    assert Verifier(tmp_path / "fitted", dtype="bfloat16").cameras == ("front", "wrist")
    model, _ = tiny.build("qwen3_vl")
    for weight in model.parameters():
        weight.data *= 1.1
    model.save_pretrained(base)
    with pytest.raises(VerifierError, match="other weights"):
        Verifier(tmp_path / "fitted")


def test_memory_follows_the_features_and_not_the_frames(tmp_path):
    def large():
        frames = np.arange(0, 240, 60, dtype=np.uint8)[:, None, None, None] * np.ones((512, 512, 3), np.uint8)
        return Rollout("walk", frames, True)

    tracemalloc.start()
    fit_verifier((large() for _ in range(20)), "pixels", tmp_path, SMALL)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * large().frames.nbytes
