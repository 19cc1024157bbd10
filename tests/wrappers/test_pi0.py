"""Real LIBERO stepped through a real `PI0Policy` that is tiny and has random weights, and LeRobot's own data sets."""

import json
import shutil
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from verifier_rl import DSRL, Verifier, fit_verifier
from verifier_rl.configs.fit import FitConfig
from verifier_rl.experiments import compare
from verifier_rl.experiments.check.machine import Needs
from verifier_rl.experiments.check.robot import check_pi0
from verifier_rl.experiments.cli import main
from verifier_rl.rewards.data.read_rollouts import read_rollouts
from verifier_rl.wrappers.pi0 import CAMERAS, LeRobotPi0

from support import tiny

pytestmark = pytest.mark.pi0


@contextmanager
def tiny_sizes():
    """LeRobot fixes π0's sizes in its code, so a checkpoint cannot name smaller ones."""
    from lerobot.policies.pi0 import modeling_pi0 as pi0

    real = pi0.PaliGemmaForConditionalGenerationWithPiGemma

    def shrunk(config):
        vision = config.vision_config
        vision.hidden_size = vision.intermediate_size = 16
        vision.num_hidden_layers, vision.num_attention_heads = 1, 2
        vision.projection_dim = config.text_config.hidden_size
        return real(config=config)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pi0, "get_gemma_config", lambda variant: pi0.GemmaConfig(32, 1, 32, 8, 1, 8))
        patch.setattr(pi0, "PaliGemmaForConditionalGenerationWithPiGemma", shrunk)
        yield


def load_tiny(folder):
    with tiny_sizes():
        return LeRobotPi0.load(folder)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    from lerobot.configs import FeatureType, PolicyFeature
    from lerobot.policies.pi0 import modeling_pi0 as pi0
    from lerobot.policies.pi0.processor_pi0 import make_pi0_pre_post_processors

    folder = tmp_path_factory.mktemp("pi0")
    tiny.tokenizer().save_pretrained(folder / "words")
    image, state = PolicyFeature(FeatureType.VISUAL, (3, 256, 256)), PolicyFeature(FeatureType.STATE, (8,))
    config = pi0.PI0Config(
        input_features={
            "observation.images.image": image,
            "observation.images.image2": image,
            "observation.state": state,
        },
        output_features={"action": PolicyFeature(FeatureType.ACTION, (7,))},
        text_tokenizer_name=str(folder / "words"),
        num_inference_steps=2,
        device="cpu",
    )
    statistics = {
        "observation.state": {"mean": torch.ones(8), "std": torch.full((8,), 2.0)},
        "action": {"mean": torch.full((7,), 0.25), "std": torch.full((7,), 0.01)},
    }
    with tiny_sizes():
        for part in (pi0.PI0Policy(config), *make_pi0_pre_post_processors(config, statistics)):
            part.save_pretrained(folder)
        yield folder


def test_pi0_gets_liberos_inputs_and_its_noise_steers_the_robot(checkpoint, libero_assets, monkeypatch):
    policy, batches = LeRobotPi0.load(str(checkpoint)), []
    predict = policy._policy.predict_action_chunk
    monkeypatch.setattr(
        policy._policy, "predict_action_chunk", lambda b, noise: batches.append((b, noise)) or predict(b, noise=noise)
    )
    with DSRL(gym.make("verifier_rl/Libero-v0"), policy) as env:
        assert (env.action_space.shape, env.observation_space["pixels"].shape) == ((32,), (64, 64, 3))
        ends = []
        for latent in (0.5, -0.5, 0.5):
            start, _ = env.reset(seed=0)
            raw = [env.unwrapped.camera(name, 256)[::-1] for name in CAMERAS]
            ends.append(env.step(np.full(32, latent, np.float32))[0]["state"])
    assert (ends[0] == ends[2]).all()
    assert (ends[0] != ends[1]).any()
    batch, noise = batches[-1]
    assert noise.tolist() == np.full((1, 50, 32), 0.5).tolist()
    np.testing.assert_allclose(batch["observation.state"][0], (start["state"] - 1) / 2, atol=1e-6)
    for key, frame in zip(("image", "image2"), raw, strict=True):
        np.testing.assert_allclose(
            batch[f"observation.images.{key}"][0].permute(1, 2, 0), frame[::-1, ::-1] / 255, atol=1e-6
        )


def test_a_batch_equals_its_envs_one_by_one_and_actions_are_unnormalised(checkpoint):
    policy, rng = LeRobotPi0.load(str(checkpoint)), np.random.default_rng(0)
    observations = {name: rng.integers(0, 256, (2, 256, 256, 3), dtype=np.uint8) for name in CAMERAS}
    observations["state"], noise = rng.random((2, 8), np.float32), rng.standard_normal((2, 50, 32), np.float32)
    both = policy.act(observations, noise, ["lift", "drop it"])
    alone = policy.act({name: rows[1:] for name, rows in observations.items()}, noise[1:], ["drop it"])
    np.testing.assert_allclose(both[1:], alone, atol=1e-5)
    np.testing.assert_allclose(both, np.full((2, 50, 7), 0.25), atol=0.1)


def test_the_check_finds_a_checkpoint_without_statistics(checkpoint, tmp_path):
    assert "statistics" in check_pi0(str(checkpoint), Needs())
    file = shutil.copytree(checkpoint, tmp_path / "bare") / "policy_preprocessor.json"
    steps = [step | {"state_file": None} for step in json.loads(file.read_text())["steps"]]
    file.write_text(json.dumps({"steps": steps}))
    with pytest.raises(ValueError, match="no normalisation statistics"):
        check_pi0(str(file.parent), Needs())


@pytest.mark.parametrize("damage", ["no file", "one tensor"])
def test_missing_weights_are_an_error(checkpoint, tmp_path, damage):
    weights = shutil.copytree(checkpoint, tmp_path / "copy") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items() if name != "model.state_proj.weight"}
    weights.unlink()
    if damage == "one tensor":
        save_file(tensors, weights)
    with pytest.raises(ValueError, match="would be random"):
        LeRobotPi0.load(str(weights.parent))


def test_the_papers_comparison_runs_shrunk(checkpoint, libero_assets, tmp_path, monkeypatch):
    class LoadedByEachRun:
        def __reduce__(self):
            return load_tiny, (str(checkpoint),)

    monkeypatch.setattr(compare, "compare", partial(compare.compare, policy=LoadedByEachRun()))
    judge = tiny.save("qwen3_vl", tmp_path / "judge")
    flags = f"""--policy {checkpoint} --verifier.model {judge} --verifier.base-url None
        --verifier.analysis-tokens 2 --form paper-all --frames 2 --image-size 64 --steps 800 --evaluations 1 --envs 2
        --evaluation-episodes 1 --sac.warmup 36 --sac.updates 1 --sac.batch-size 8 --out {tmp_path / "run"}"""
    main(["compare", "libero-ketchup", *flags.split(), "--seeds", "0"])
    arms = json.loads((tmp_path / "run/summary.json").read_text())["arms"]
    assert {name: arm["seeds"] for name, arm in arms.items()} == {"sparse": [0], "verifier": [0]}
    assert '"scored": 2' in (tmp_path / "run/verifier/seed-0/run.json").read_text()


@pytest.mark.lerobot_data
@pytest.mark.parametrize("kind", ["video", "image"])
def test_a_data_set_that_lerobot_wrote_is_read(tmp_path, kind):
    from lerobot.datasets import LeRobotDataset

    camera = {"dtype": kind, "shape": (64, 64, 3), "names": ["height", "width", "channels"]}
    features = {"observation.images.wrist": camera, "observation.images.top": camera}
    features["next.success"] = {"dtype": "bool", "shape": (1,), "names": None}
    data = LeRobotDataset.create("test/test", 10, features=features, root=tmp_path / "set", use_videos=kind == "video")
    for length, first in [(5, 0), (9, 100)]:
        for step in range(length):
            top = np.full((64, 64, 3), first + 10 * step, np.uint8)
            frame = {"observation.images.top": top, "observation.images.wrist": 0 * top, "task": f"task {first}"}
            data.add_frame(frame | {"next.success": np.array([step == 8])})
        data.save_episode()
    data.finalize()
    rollouts = list(read_rollouts(tmp_path / "set", 3))
    assert [(x.task, x.success) for x in rollouts] == [("task 0", False), ("task 100", True)]
    np.testing.assert_allclose([x.frames.mean((1, 2, 3)) for x in rollouts], [[0, 20, 40], [100, 140, 180]], atol=4)
    assert rollouts[1].goal_step == 8

    from lerobot.rewards import RABCWeights

    fit_verifier([replace(rollouts[1], task="lift")] * 2, "pixels", tmp_path / "fitted", FitConfig(image_size=32))
    main(f"relabel {tmp_path}/set --model {tmp_path}/fitted --task lift --repo-id test/test".split())
    weights = RABCWeights(LeRobotDataset("test/test", tmp_path / "set"), "verifier-rl", "progress", chunk_size=2)
    progress = [weights.progress_lookup[index] for index in range(5, 14)]
    assert progress == sorted(set(progress))
    assert progress[::4] == pytest.approx(Verifier(tmp_path / "fitted").progress("lift", rollouts[1].frames), abs=1e-4)
