"""The reward under TRL's real trainers, judged by the advantages that they compute."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import peft
import PIL.Image
import pytest
import torch

from verifier_rl import Verifier, VerifierConfig, VerifierReward, verifier_reward

from support import tiny, trl_harness
from support.fakes import Ranker
from support.trl_harness import make_trainer

ROWS = [{"prompt": prompt, "answer": "1"} for prompt in "AB"]
Z = np.array([-3, -1, 1, 3]) / np.sqrt(5)


def padded(answers):
    """The n-th completion is longer by n, which a `Ranker` prefers."""
    return lambda prompt, n: "x" * n + f"\\boxed{{{answers[n]}}}"


def advantages(folder, reward, script, **settings):
    trainer = make_trainer(folder, reward, ROWS, script, per_device_train_batch_size=8, **settings)
    trainer.train()
    return np.reshape(trainer.seen[0], (2, 4))


@pytest.mark.parametrize("weight", [0.1, 0.01])
@pytest.mark.parametrize("settings", [{}, {"scale_rewards": "none"}, {"scale_rewards": "batch"}])
def test_the_weight_means_what_it_says_in_all_wrong_and_all_right_groups(tmp_path, weight, settings):
    got = advantages(tmp_path, VerifierReward(Ranker(), weight=weight), padded("22221111"), **settings)
    np.testing.assert_allclose(got, [weight * Z] * 2, atol=1.5e-3)


def zero(completions, **_):
    return [0.0] * len(completions)


def wrapping(reward):
    def wrapper(**keywords):
        return reward(**keywords)

    return [wrapper]


@pytest.mark.parametrize("aggregation", ["sum_then_normalize", "normalize_then_sum"])
@pytest.mark.parametrize("arrange", [lambda reward: [zero, reward], VerifierReward.parts, wrapping])
def test_beside_other_rewards_the_weight_and_a_judges_noise_stay_small(tmp_path, arrange, aggregation):
    def got(verifier, weight):
        rewards = arrange(VerifierReward(verifier, weight=weight))
        return advantages(tmp_path, rewards, padded("22221111"), multi_objective_aggregation=aggregation)

    np.testing.assert_allclose(got(Ranker(), 0.001), [0.001 * Z] * 2, atol=1e-6)
    assert 0 < np.abs(got(Ranker(lambda text: 0.0005 * len(text)), 0.1)).max() < 0.004


def test_a_group_that_another_reward_tells_apart_is_scaled_as_usual(tmp_path):
    def first_is_best(completions, **_):
        return [float(n == 0) for n in range(len(completions))]

    got = advantages(tmp_path, [first_is_best, VerifierReward(Ranker(), weight=0.001)], padded("22222222"))
    np.testing.assert_allclose(got[0], [1.5, -0.5, -0.5, -0.5], atol=5e-3)
    np.testing.assert_allclose(got[1], 0.001 * Z, atol=1e-6)


def test_a_box_inside_think_tags_that_are_special_tokens_is_no_answer(tmp_path):
    texts = [r"<think>\boxed{1}</think>I give up", r"<think>hm</think>\boxed{1}"]
    settings = {"scale_rewards": "none", "num_generations": 2, "per_device_train_batch_size": 2}
    trainer = make_trainer(tmp_path, VerifierReward(weight=0), ROWS[:1], lambda prompt, n: texts[n], **settings)
    trainer.processing_class.add_special_tokens({"additional_special_tokens": ["<think>", "</think>"]})
    assert trainer.processing_class.decode(trainer.processing_class.encode("<think>"), skip_special_tokens=True) == ""
    trainer.train()
    assert trainer.seen[0] == pytest.approx([-0.55, 0.55])


def test_open_ended_tasks_get_the_general_rubric_and_pay_for_a_cut_off_but_not_for_a_box(tmp_path):
    texts, reward = [r"\boxed{1}", "a poem", "a song", "a long…"], VerifierReward(open_ended=True, weight=1e-6)
    trainer = make_trainer(tmp_path, reward, ROWS, lambda prompt, n: texts[n])
    trainer.train()
    assert trainer.seen[0] == pytest.approx([0.025, 0.025, 0.025, -0.075], abs=1e-4)
    assert reward.judge_of(trainer).config.rubric == "general"


def test_the_format_term_keeps_its_size_and_mixed_groups_are_scaled_as_usual(tmp_path):
    texts = [r"\boxed{2}", r"\boxed{2}", "no box", r"\boxed{2} cut…", r"\boxed{1}", *[r"\boxed{2}"] * 3]
    got = advantages(tmp_path, VerifierReward(weight=0), lambda prompt, n: texts[n])
    np.testing.assert_allclose(got, [[0.05, 0.05, -0.05, -0.05], [1.5, -0.5, -0.5, -0.5]], atol=1e-3)


def test_rloo_gets_the_plain_rewards(tmp_path):
    got = advantages(tmp_path, VerifierReward(Ranker()), padded("22222222"), kind="RLOO", beta=0.0)
    np.testing.assert_allclose(got, [0.1 * Z * 4 / 3] * 2, atol=1e-5)


def test_the_three_parts_add_up_to_the_whole(tmp_path):
    reward, script = VerifierReward(Ranker()), padded("12222222")
    whole = advantages(tmp_path, reward, script, scale_rewards="none")
    np.testing.assert_allclose(advantages(tmp_path, reward.parts(), script, scale_rewards="none"), whole, atol=1e-6)


def test_each_part_is_logged_and_evaluating_single_completions_asks_no_verifier(tmp_path):
    verifier = Ranker()
    settings = {"per_device_train_batch_size": 8, "num_generations_eval": 1}
    trainer = make_trainer(tmp_path, VerifierReward(verifier), ROWS, padded("12222222"), **settings)
    trainer.train()
    logged = trainer.state.log_history[0]
    want = {"correctness": 1 / 8, "format": 1, "preference": 0.1 * np.abs(Z).mean(), "rescued_share": 1}
    want |= {"correlation_with_length": 1, "correlation_with_correctness": -np.sqrt(0.6), "failed_groups": 0}
    assert {name: logged[f"verifier/{name}"] for name in want} == pytest.approx(want, abs=1e-5)
    trainer.evaluate()
    assert (trainer.state.log_history[-1]["eval_verifier/correctness"], len(verifier.calls)) == (0.5, 2)


def test_thinking_that_the_template_opened_and_nothing_closed_is_no_answer(tmp_path):
    rows = [{"prompt": [{"role": "user", "content": "A"}], "answer": "1"}]
    texts = [r"so \boxed{1}", r"so</think>\boxed{1}"]
    settings = {"scale_rewards": "none", "num_generations": 2, "per_device_train_batch_size": 2}
    trainer = make_trainer(tmp_path, VerifierReward(weight=0), rows, lambda prompt, n: texts[n], **settings)
    trainer.processing_class.chat_template = tiny.TEMPLATE + "<think>\n"
    trainer.train()
    assert trainer.seen[0] == pytest.approx([-0.55, 0.55])


def test_two_processes_share_the_work_match_one_and_fail_together(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    tests = Path(trl_harness.__file__).parents[1]
    subprocess.run([sys.executable, *launch, "-m", trl_harness.__name__, tmp_path], cwd=tests, check=True, timeout=300)
    alone, calls = trl_harness.split_groups(tmp_path, 1)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert [len(batch) for batch in alone.seen] == [12, 6]
    assert (calls, [rank["calls"] for rank in ranks]) == (3, [2, 1])
    for rank in ranks:
        assert rank["advantages"] == alone.seen
        assert "disk on fire" in rank["error"]


@pytest.mark.parametrize("source", ["folder", "memory", "lora", "pissa"])
def test_the_default_judge_is_the_frozen_starting_checkpoint(tmp_path, source):
    folder = tiny.save("qwen3", tmp_path / "policy")
    adapter = {"lora": True, "pissa": "pissa"}.get(source)
    trainer = make_trainer(
        tmp_path,
        verifier_reward,
        ROWS,
        padded("2222"),
        model=None if source == "memory" else folder,
        peft_config=adapter and peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=adapter),
        learning_rate=0.05,
        max_steps=2,
    )
    before = [weight.clone() for weight in trainer.model.parameters()]
    trainer.train()
    assert not all(map(torch.equal, before, trainer.model.parameters(), strict=True))
    judge = verifier_reward.judge_of(trainer)
    assert judge.score("t", "c") == pytest.approx(Verifier(folder, rubric="math").score("t", "c"), abs=1e-5)
    shared = judge.backend.model.lm_head.weight is trainer.model.lm_head.weight
    assert shared == (source == "lora")
    assert trainer.state.log_history[0]["verifier/comparisons"] >= 4


def test_the_self_judge_has_one_cache_and_says_that_it_loads_no_other_model(tmp_path):
    reward = VerifierReward(self_judge=VerifierConfig(model="another", cache=str(tmp_path / "cache")))
    trainer = make_trainer(tmp_path, reward, ROWS, padded("2222"))
    with pytest.warns(UserWarning, match="model and base_url are not used"):
        trainer.train()
    judge = reward.judge_of(trainer)
    assert judge.score("t", "c") == judge.score("t", "c")
    assert (judge.usage.cache_hits, type(judge.backend.inner).__name__) == (1, "LocalBackend")


def test_a_vision_policy_judges_its_own_image_prompts(tmp_path):
    image = PIL.Image.new("RGB", (64, 64), "red")
    rows = [{"prompt": [{"role": "user", "content": "How many?"}], "image": image, "answer": "1"}]
    banned = {"suppress_tokens": list(range(256, 264))}  # A random policy would write image tokens.
    trainer = make_trainer(tmp_path, verifier_reward, rows, max_completion_length=6, generation_kwargs=banned)
    trainer.train()
    assert verifier_reward.judge_of(trainer).usage.images in (1, 2)
    assert 0 < np.abs(trainer.seen[0]).max() < 0.2
