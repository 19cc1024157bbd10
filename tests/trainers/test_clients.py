"""The clients for verl and ART against a real server, called as those trainers' source calls them."""

import ast
import asyncio
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from verifier_rl import Verifier, group_reward
from verifier_rl.trainers.clients import art_reward, verl_reward

from support.fakes import FirstNumberBackend
from support.serving import serving

ALL_WRONG = [r"0.2 \boxed{3}", r"0.9 \boxed{2}", r"0.5 \boxed{2}"]
VERIFIER = Verifier(FirstNumberBackend())


@pytest.fixture(scope="module")
def url():
    with serving(VERIFIER) as address:
        yield address


def from_verl(url, texts, info, **settings):
    async def together():
        row = {"data_source": "math", "ground_truth": np.array(["1"]), "extra_info": info, "url": url}
        return await asyncio.gather(*(verl_reward.compute_score(solution_str=x, **row, **settings) for x in texts))

    return np.array(asyncio.run(together()), np.float32)


def from_art(url, texts, **settings):
    def trajectory(text):
        messages = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": text}]
        history = SimpleNamespace(as_chat_completions_history=lambda: SimpleNamespace(messages=messages))
        return SimpleNamespace(history=lambda: history, reward=0.0, metrics={})

    group = SimpleNamespace(trajectories=list(map(trajectory, texts)))
    return np.array([x.reward for x in asyncio.run(art_reward.score_group(group, url, **settings)).trajectories])


def test_after_each_trainers_scaling_a_preference_keeps_its_weight(url):
    want = np.array(group_reward("Q", ALL_WRONG, VERIFIER, "1").rewards)
    for rewards in (from_verl(url, ALL_WRONG, {"question": "Q"}, group_size=3), from_art(url, ALL_WRONG, gold="1")):
        assert (rewards - rewards.mean()) / (rewards.std() + 1e-6) == pytest.approx(want - want.mean(), abs=1e-4)
    assert from_art(url, ALL_WRONG, gold="1", scaled=False) == pytest.approx(want)


def test_verls_validation_rows_get_their_correctness_at_once(url):
    texts = [r"0.2 \boxed{1}", r"0.9 \boxed{2}"]
    assert from_verl(url, texts, {"question": "Q", "split": "test"}, group_size=8).tolist() == [1, 0]


def test_a_row_with_no_task_is_refused(url):
    with pytest.raises(ValueError, match="question"):
        from_verl(url, ALL_WRONG, {"index": 0}, group_size=3)


def test_art_with_no_gold_prefers_what_the_verifier_does(url):
    assert from_art(url, ["0.2", "0.9", "0.5"]).argsort().tolist() == [0, 2, 1]


@pytest.mark.parametrize("module", [art_reward, verl_reward])
def test_each_client_stands_alone_on_an_older_python(module):
    source = Path(module.__file__).read_text()
    ast.parse(source, feature_version=(3, 10))
    assert "verifier_rl" not in source
