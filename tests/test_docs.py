"""Run the manual's Python examples, with tiny random models for the large ones and short budgets."""

import json
import re
from pathlib import Path

import pytest

from support import tiny
from support.mock_server import MockServer

ROOT = Path(__file__).parent.parent
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


@pytest.fixture(scope="module")
def substitutes(tmp_path_factory):
    folder, server = tmp_path_factory.mktemp("docs"), MockServer()
    text, vision = (repr(tiny.save(kind, folder / kind)) for kind in ("qwen3", "qwen3_vl"))
    (folder / "math.jsonl").write_text(json.dumps({"problem": "1 + 1?", "solution": "\\boxed{2}"}))
    short = "max_steps=1, per_device_train_batch_size=2, num_generations=2, max_completion_length=4"
    short += ", use_cpu=True, bf16=False"
    yield {
        r'"Qwen/Qwen3-32B", (\w+_url)="[^"]+"': rf'"judge", \1="{server.url}"',
        r'"Qwen/Qwen3-\d+B"': text,
        r'"Qwen/Qwen3-VL-8B-Instruct"': vision,
        r'"DigitalLearningGmbH/MATH-lighteval"': f'"json", data_files="{folder}/math.jsonl"',
        r"train_dataset=math": f'train_dataset=math, args=__import__("trl").GRPOConfig({short})',
        r"100_000, evaluation_episodes=20": "10, evaluation_episodes=1, evaluations=1, frames=2",
        r"100_000": "70",
        r"count=10": "count=4",
        r"FlowConfig\(\)": "FlowConfig(demonstrations=2, updates=20)",
    }
    server.stop()


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_runs(name, substitutes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = EXAMPLES[name]
    for pattern, replacement in substitutes.items():
        code = re.sub(pattern, replacement, code)
    exec(code, {"__name__": "example"})
    assert not list(tmp_path.rglob("failure.txt"))
