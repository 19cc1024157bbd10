"""Run the manual's Python examples, and hold the import paths that a released manual shows."""

import json
import re
import tomllib
from importlib import import_module
from pathlib import Path

import pytest

import verifier_rl

from support import tiny
from support.mock_server import MockServer
from support.models import TEXT_MODEL

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}

# What the manual of release 0.1.0 shows, below verifier_rl.
RELEASED_AT_TOP = [
    "DSRL",
    "ProgressReward",
    "RelabelingReplayBuffer",
    "Verifier",
    "VerifierReward",
    "verifier_reward",
]
RELEASED_HOMES = [
    "configs.robot.FlowConfig",
    "configs.robot.RobotRun",
    "configs.robot.SacConfig",
    "experiments.audit.audit_verifier",
    "experiments.cli.main",
    "experiments.compare.compare",
    "trainers.callbacks.LogVerifierHealth",
    "trainers.dsrl_sac.DsrlSAC",
    "trainers.fit.fit_verifier",
    "trainers.vec_dsrl.VecDSRL",
    "wrappers.chunks.Cameras",
    "wrappers.dsrl.FlowPolicy",
    "wrappers.flow.clone_script",
    "wrappers.pi0.LeRobotPi0",
    "wrappers.pi0.OpenPi0",
    "wrappers.relabelling.RelabelQueue",
    "wrappers.scripted.scripted_rollouts",
]


@pytest.fixture(scope="module")
def substitutes(tmp_path_factory):
    """Patterns and their replacements, in order: a mock for servers, tiny random models, and short budgets."""
    folder, server = tmp_path_factory.mktemp("docs"), MockServer()
    text, vision = (repr(tiny.save(kind, folder / kind)) for kind in ("qwen3", "qwen3_vl"))
    (folder / "math.jsonl").write_text(json.dumps({"problem": "1 + 1?", "solution": "\\boxed{2}"}))
    short = "max_steps=1, per_device_train_batch_size=2, num_generations=2, max_completion_length=4"
    short += ", use_cpu=True, bf16=False"
    yield {
        r'"[^"]+",\s+(\w+_url)="[^"]+"': rf'"judge", \1="{server.url}"',
        r'"Qwen/Qwen3-\d+B"': text,
        f'"{TEXT_MODEL}"': text,
        r'"Qwen/Qwen3-VL-8B-Instruct"': vision,
        r'"DigitalLearningGmbH/MATH-lighteval"': f'"json", data_files="{folder}/math.jsonl"',
        r"train_dataset=math": f'train_dataset=math, args=__import__("trl").GRPOConfig({short})',
        r"100_000, evaluation_episodes=20": "10, evaluation_episodes=1, evaluations=1, frames=2",
        r"(?s)(HerReplayBuffer\))\.learn\(100_000": r"\1.learn(110",
        r"100_000|\b(8|20)_000": "70",
        r"count=10": "count=4",
        r"FlowConfig\(\)": "FlowConfig(demonstrations=2, updates=20)",
        # Each run of a comparison is a process that imports torch again.
        r'"runs/mine",': '"runs/mine", arms=["verifier"],',
        r'arms=\["sparse", "verifier"\]': 'arms=["verifier"]',
    }
    server.stop()


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_runs(name, substitutes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MUJOCO_GL", "egl")
    code = EXAMPLES[name]
    for pattern, replacement in substitutes.items():
        code = re.sub(pattern, replacement, code)
    assert "localhost" not in code, "An example may reach only the mock server"
    exec(code, {"__name__": "example"})
    assert not list(tmp_path.rglob("failure.txt"))


@pytest.mark.parametrize("path", RELEASED_HOMES)
def test_a_released_path_is_where_its_name_is_defined(path):
    module, _, name = f"verifier_rl.{path}".rpartition(".")
    assert getattr(import_module(module), name).__module__ == module


@pytest.mark.parametrize("name", RELEASED_AT_TOP)
def test_a_released_top_level_name_imports(name):
    assert callable(getattr(verifier_rl, name))


def test_check_answer_is_exported_where_it_was_released():
    from verifier_rl.rewards import check_answer

    assert check_answer(r"\boxed{4}", "4") is True


def test_the_reference_covers_the_top_level_the_released_paths_and_the_settings():
    text = "\n".join(page.read_text("utf-8") for page in DOCS.glob("reference/*.md"))
    paths = set(re.findall(r"^::: verifier_rl\.(\S+)", text, re.MULTILINE))
    assert set(RELEASED_HOMES) - paths == {"experiments.cli.main"}  # It is run, not imported.

    configs = "\n".join(module.read_text("utf-8") for module in ROOT.glob("configs/*.py"))
    settings = re.findall(r"^class (\w+(?:Config|Run))\b", configs, re.MULTILINE)
    assert {*verifier_rl.__all__, *settings} <= {path.rpartition(".")[2] for path in paths}


def test_the_navigation_lists_exactly_the_pages():
    navigation = tomllib.loads((ROOT / "zensical.toml").read_text("utf-8"))["project"]["nav"]
    listed = re.findall(r'"([^"]+\.md)"', json.dumps(navigation))
    assert sorted(listed) == sorted(page.relative_to(DOCS).as_posix() for page in DOCS.rglob("*.md"))
