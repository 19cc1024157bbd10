import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import verifier_rl

ROOT = Path(__file__).parent.parent
FOLDERS = ("configs", "experiments", "rewards", "trainers", "wrappers")


def test_every_package_is_listed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {file.parent.relative_to(ROOT).parts for folder in FOLDERS for file in (ROOT / folder).rglob("*.py")}
    assert set(listed) == {"verifier_rl", *(".".join(("verifier_rl", *parts)) for parts in found)}


def test_every_public_name_resolves():
    assert [getattr(verifier_rl, name).__name__ for name in verifier_rl.__all__] == verifier_rl.__all__


def test_importing_and_asking_for_help_load_no_heavy_framework():
    script = (
        "import sys; from verifier_rl import DSRL, ProgressReward, Verifier, verifier_reward\n"
        "from verifier_rl.experiments.cli import main; main(['--help'])\n"
        "assert not {'torch', 'transformers', 'trl', 'mujoco', 'sympy', 'scipy', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.packaging
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_clean_install_works_beside_a_users_own_rewards_module(tmp_path, source):
    def run(*command):
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)

    (tmp_path / "rewards.py").write_text("raise ImportError('the wrong rewards')")
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        assert run(sys.executable, "-m", "pip", "wheel", "--no-deps", requirement).returncode == 0
        [requirement] = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", "env")
    installed = run("env/bin/pip", "install", requirement)
    assert installed.returncode == 0, installed.stderr
    script = (
        "from verifier_rl import Verifier; from verifier_rl.rewards import check_answer\n"
        "print(check_answer(r'\\boxed{\\sqrt8}', r'2\\sqrt2')); Verifier('org/model', rubric='math')"
    )
    done = run("env/bin/python", "-c", script)
    assert done.stdout == "True\n"
    assert 'pip install ".[local]"' in done.stderr
    assert "--sac.updates" in run("env/bin/verifier-rl", "train", "fetch", "--help").stdout
