"""Where a model is put, and scoring with one that is split. The GPUs are pretended."""

import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from torch.utils._pytree import tree_map_only
from transformers.integrations import deepspeed

from verifier_rl import Verifier, VerifierConfig
from verifier_rl.rewards.backends.local import loading
from verifier_rl.rewards.backends.local.backend import LocalBackend

from support import tiny


def scores(model, processor, sees):
    config = VerifierConfig(criteria=1, min_mass=0, analysis_tokens=3)
    verifier = Verifier.from_config(config, LocalBackend(model, processor, batch_tokens=512))
    frames = list(np.random.default_rng(0).integers(0, 256, (2, 64, 64, 3), np.uint8))
    results = verifier.rank("Add 2 and 2", ["4", "five", "22"]).scores
    results += verifier.progress("Lift it", frames if sees else ["up", "higher"])
    return [*results, verifier.with_settings(analysis=True).score("Add 2 and 2", "4")]


def whole_and_split(kind):
    """The last layer, the norm and the head lie on the second device, behind hooks as `device_map` leaves them."""

    def to_second_device(_, *inputs):
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to("gpu:1"), inputs)

    model, processor = tiny.build(kind)
    whole = scores(model, processor, kind != "qwen3")
    from support.two_devices import TwoDevices

    with TwoDevices():
        decoder = model.to("gpu:0").get_decoder()
        for part in (decoder.layers[-1], decoder.norm, model.get_output_embeddings()):
            part.to("gpu:1").register_forward_pre_hook(to_second_device, with_kwargs=True)
        return whole, scores(model, processor, kind != "qwen3")


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_vl"])
def test_a_model_that_is_split_over_two_devices_gives_the_same_scores(kind):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        whole, split = pool.submit(whole_and_split, kind).result()
    assert split == pytest.approx(whole, abs=1e-4)


@pytest.mark.parametrize(("rank", "count", "want"), [(None, 2, "cuda"), ("1", 2, "cuda:1"), ("3", 1, "cuda:0")])
def test_each_launched_process_takes_its_own_gpu(monkeypatch, rank, count, want):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: count)
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    if rank:
        monkeypatch.setenv("LOCAL_RANK", rank)
    assert loading._own_device() == want


def test_only_a_model_that_is_too_large_for_one_gpu_is_spread(monkeypatch):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index: (40e9, 40e9))
    small, large = (transformers.Qwen3Config(num_hidden_layers=layers) for layers in (16, 64))
    assert loading._spread(small, torch.bfloat16) == {}
    assert loading._spread(large, torch.bfloat16)["max_memory"] == {0: 34e9, 1: 34e9}


def test_a_trainers_sharding_leaves_the_verifier_whole(tmp_path, monkeypatch):
    class Zero3:
        def is_zero3(self):
            return True

    tiny.save("qwen3", tmp_path)
    want, settings = loading.load_weights(str(tmp_path)).state_dict(), Zero3()
    monkeypatch.setattr(deepspeed, "_hf_deepspeed_config_weak_ref", lambda: settings)
    for name in ("ACCELERATE_USE_FSDP", "FSDP_CPU_RAM_EFFICIENT_LOADING", "LOCAL_RANK"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    torch.testing.assert_close(loading.load_weights(str(tmp_path)).state_dict(), want)
    assert deepspeed.is_deepspeed_zero3_enabled()
    assert os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] == "1"


def test_layers_that_are_not_read_are_not_loaded(tmp_path):
    whole = loading.load_weights(str(tiny.save("qwen3_vl", tmp_path))).state_dict()
    cut = loading.load_weights(str(tmp_path), depth=loading.Depth(decoder=1, tower=1)).state_dict()
    kept = {name: weight for name, weight in whole.items() if not re.search(r"\.(layers|blocks)\.[1-9]", name)}
    torch.testing.assert_close(cut, kept)
