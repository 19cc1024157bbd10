"""What release 0.1.0 wrote under Python 3.11 opens whole. `released/write_0_1_0.py` made the files."""

import json
import shutil
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3 import SAC

from verifier_rl import ProgressReward, Verifier
from verifier_rl.configs.robot import RobotRun, SacConfig
from verifier_rl.experiments.cli import main
from verifier_rl.experiments.compare import compare
from verifier_rl.trainers.dsrl_sac import DsrlSAC
from verifier_rl.wrappers.flow import SmallFlowPolicy

from support.fakes import Brightness, Corridor
from support.models import TEXT_MODEL

RELEASED = Path(__file__).parent / "released/0.1.0"
EXPECTED = json.loads((RELEASED / "expected.json").read_text())


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "copy"))


def read(path):
    return json.loads(Path(path).read_text())


def test_a_fitted_verifier_gives_a_recorded_rollout_the_same_rewards(capsys):
    main(["relabel", "rollouts", "--model", "robot-run/verifier"])
    assert json.loads(capsys.readouterr().out)["rewards"] == pytest.approx(EXPECTED["rewards"], abs=1e-4)


def test_a_cache_still_answers():
    verifier = Verifier(TEXT_MODEL, cache="cache.sqlite", criteria=1)
    assert verifier.score("What is 12 × 12?", "144") == pytest.approx(EXPECTED["cached_score"], abs=1e-12)
    assert (verifier.usage.cache_hits, verifier.usage.computed_tokens) == (1, 0)


def test_a_flow_policy_acts_the_same():
    policy = SmallFlowPolicy.load(next(Path("robot-run").glob("policy-*.safetensors")))
    chunk = policy.act({"state": np.zeros((1, 11), np.float32)}, np.ones((1, 5, 4)), [""])
    np.testing.assert_allclose(chunk, EXPECTED["chunk"], atol=1e-5)


@pytest.mark.parametrize(("name", "algorithm"), [("sac", SAC), ("dsrl", DsrlSAC)])
def test_a_model_acts_the_same_and_its_buffer_loses_no_transition(name, algorithm):
    env = ProgressReward(Corridor(keyed=name == "dsrl"), Brightness(), weight=2, gamma=0.9)
    model = algorithm.load(f"{name}/model.zip", env)
    observation = {"x": np.ones(1, np.float32)} if name == "dsrl" else np.ones(1, np.float32)
    assert model.predict(observation, deterministic=True)[0] == pytest.approx(EXPECTED[name]["action"], abs=1e-6)

    model.load_replay_buffer(f"{name}/buffer.pkl")
    buffer = model.learn(5, reset_num_timesteps=False).replay_buffer
    buffer.flush()
    # Two episodes were stored, two were waiting, two steps of one had run, and one is new.
    assert (buffer.size(), buffer.queue.scored, buffer.queue.imputed) == (27, 5, 1)
    np.testing.assert_allclose(
        np.delete(buffer.rewards[:27, 0], [20, 21]), EXPECTED[name]["rewards"][:5] * 5, rtol=1e-6
    )


def test_a_comparison_gives_the_same_summary_and_gains_a_seed():
    before = read("comparison/summary.json")
    main(["report", "comparison"])
    for name, arm in read("comparison/summary.json")["arms"].items():
        assert {key: arm[key] for key in before["arms"][name]} == before["arms"][name]

    config = RobotRun(steps=20, evaluations=2, evaluation_episodes=1, sac=SacConfig(updates=1, warmup=30, batch_size=4))
    summary = compare(config, "comparison", ["verifier"], [1], make_env=Corridor, verifier=Brightness())
    assert summary["arms"]["verifier"]["seeds"] == [0, 1]
    assert not read("comparison/verifier/seed-1/run.json")["config"]["refit"], "one arm never mixes two methods"
    assert set(summary["mujoco"]) == {"3.3.7", version("mujoco")}
    assert "whose contacts differ" in Path("comparison/report.html").read_text()


def test_a_stopped_robot_run_resumes_and_names_the_mujoco_of_each_stretch():
    before = read("robot-run/run.json")
    main(f"{EXPECTED['robot_command']} --out robot-run".split())
    after = read("robot-run/run.json")
    assert (after["complete"], after["curve"][:2], after["fit_steps"]) == (True, before["curve"], before["fit_steps"])
    stretches = [(stretch["from_step"], stretch["versions"]["mujoco"]) for stretch in after["stretches"]]
    assert stretches == [(0, "3.3.7"), (215, version("mujoco"))]
    assert len(list(Path("robot-run").glob("policy-*"))) == 1, "the stored base policy was found again"


def test_a_stopped_grpo_run_resumes():
    before = read("grpo-run/run.json")
    main(f"{EXPECTED['grpo_command']} --out grpo-run".split())
    after = read("grpo-run/run.json")
    assert (after["complete"], after["curve"][:2], len(after["curve"])) == (True, before["curve"], 3)
    assert [stretch["from_step"] for stretch in after["stretches"]] == [0, 1]
