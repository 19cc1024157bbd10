import json
import os
import shlex
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest

import verifier_rl

from support.models import VISION_MODEL

ROOT = Path(__file__).parent.parent
FOLDERS = ("configs", "experiments", "rewards", "trainers", "wrappers")


def test_every_package_is_listed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {file.parent.relative_to(ROOT).parts for folder in FOLDERS for file in (ROOT / folder).rglob("*.py")}
    assert set(listed) == {"verifier_rl", *(".".join(("verifier_rl", *parts)) for parts in found)}


def test_every_public_name_resolves():
    assert [getattr(verifier_rl, name).__name__ for name in verifier_rl.__all__] == verifier_rl.__all__


@pytest.mark.parametrize("line", ["--help", "compare fetch --help"])
def test_importing_and_asking_for_help_load_no_heavy_framework(line):
    script = (
        "import atexit, sys; from verifier_rl import DSRL, ProgressReward, Verifier, verifier_reward\n"
        "atexit.register(lambda: print(*sys.modules))\n"
        "from verifier_rl.experiments.cli import main; main()"
    )
    *usage, modules = subprocess.check_output([sys.executable, "-c", script, *line.split()], text=True).splitlines()
    assert "usage" in usage[0]
    heavy = {"torch", "transformers", "trl", "mujoco", "sympy", "scipy", "matplotlib"}
    assert (heavy | {"tyro"}) & set(modules.split()) == {"tyro"}


def shell(folder, *command):
    """In a folder with its own rewards.py, and with its environment first on the path."""
    (folder / "rewards.py").write_text("raise ImportError('the wrong rewards')")
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables |= {"PATH": f"{folder}/env/bin:{variables['PATH']}", "VIRTUAL_ENV": f"{folder}/env"}
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)


def succeed(folder, *command):
    done = shell(folder, *command)
    assert done.returncode == 0, done.stderr
    return done.stdout


def install(folder, extras, source):
    """With uv, which links the large packages from its cache instead of unpacking them for each environment."""
    succeed(folder, sys.executable, "-m", "uv", "venv", "--python", sys.executable, "env")
    requirement = f"verifier-rl[{extras}] @ {source}"
    (folder / "pins.txt").write_text("\n".join(f"{name}=={version(name)}" for name in ("torch", "torchvision")))
    succeed(folder, sys.executable, "-m", "uv", "pip", "install", "--python", "env", "-c", "pins.txt", requirement)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder, git = tmp_path_factory.mktemp("wheel"), f"git+{ROOT.as_uri()}"
    succeed(folder, sys.executable, "-m", "pip", "wheel", "--no-deps", git)
    return {"git": git, "wheel": next(folder.glob("*.whl")).as_uri()}


@pytest.mark.packaging
def test_the_base_install_works_and_a_missing_extra_names_a_command_that_installs_it(tmp_path, sources):
    succeed(tmp_path, sys.executable, "-m", "venv", "env")
    succeed(tmp_path, "pip", "install", "--no-compile", sources["wheel"])
    check = r"from verifier_rl.rewards import check_answer; print(check_answer(r'\boxed{\sqrt8}', r'2\sqrt2'))"
    assert succeed(tmp_path, "python", "-c", check) == "True\n"
    assert "--sac.updates" in succeed(tmp_path, "verifier-rl", "train", "fetch", "--help")
    for extra, script in [
        ("local", "Verifier('org/model')"),
        ("gemini", "Verifier('gemini:model')"),
        ("sac", "RelabelingReplayBuffer"),
        ("openai", "Verifier('model', base_url='http://localhost:9/v1')"),
    ]:
        error = shell(tmp_path, "python", "-c", f"import verifier_rl; verifier_rl.{script}").stderr
        command = error.strip().rpartition("Run: ")[2]
        assert command == f'pip install "verifier-rl[{extra}]"'
    succeed(tmp_path, *shlex.split(command))
    succeed(tmp_path, "python", "-c", "import verifier_rl.rewards.backends.remote.openai_api")


@pytest.mark.packaging
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_job_runs_from_a_clean_install(tmp_path, sources, source):
    install(tmp_path, "fetch,local", sources[source])
    flags = "--flow.demonstrations 1 --flow.updates 20 --steps 120 --sac.warmup 10 --fit-rollouts 3 --image-size 32"
    succeed(
        tmp_path,
        *f"verifier-rl train fetch {flags} --evaluations 1 --evaluation-episodes 1 --sac.no-compile --out run".split(),
    )
    assert json.loads((tmp_path / "run/run.json").read_text())["curve"][-1]["verifier"]["scored"] >= 3


COMMAND = "from verifier_rl.experiments.cli import main; main('{}'.split())".format
ROBOT = "--reward sparse --flow.demonstrations 1 --flow.updates 20 --steps 20 --evaluations 1 --evaluation-episodes 1"
USES = {
    "local": f"from verifier_rl import Verifier; Verifier('{VISION_MODEL}').score('task', 'answer')",
    "sac": "from verifier_rl import RelabelingReplayBuffer; import verifier_rl.experiments.runs.robot.train",
    "fetch": COMMAND(f"train fetch {ROBOT}"),
    "mujoco": "import mujoco",
    "metaworld": "import gymnasium, metaworld; gymnasium.make('Meta-World/MT1', env_name='reach-v3').reset()",
    "libero": COMMAND(f"train libero-ketchup-small {ROBOT} --episode-steps 20"),
    "grpo": COMMAND("train sums --preference oracle --sums.updates 20 --steps 1 --eval-limit 2 --new-tokens 4"),
    "openai": "import verifier_rl.rewards.backends.remote.openai_api",
    "gemini": "import verifier_rl.rewards.backends.remote.gemini",
    "serve": "from verifier_rl import Verifier; from verifier_rl.experiments.serve import create_app; "
    "create_app(Verifier('http://127.0.0.1:9'))",
    "logging": "import tensorboard, wandb",
}


def test_every_extra_is_tried_alone():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(extras) - set(USES) == {"all", "dev", "pi0", "vllm"}, "the first three have environments in the Makefile"


@pytest.mark.packaging
def test_the_vllm_extra_resolves():
    command = [sys.executable, "-m", "uv", "pip", "compile", "--quiet", "pyproject.toml", "--extra", "vllm"]
    pins = subprocess.run([*command, "--python-version", "3.14"], cwd=ROOT, capture_output=True, text=True, check=True)
    assert "\nvllm==" in pins.stdout


@pytest.mark.packaging
@pytest.mark.parametrize("extra", USES)
def test_an_extra_works_alone(tmp_path, sources, extra, request):
    install(tmp_path, extra, sources["wheel"])
    if extra == "libero":
        request.getfixturevalue("libero_assets")
        command = shell(tmp_path, "python", "-c", USES[extra]).stderr.strip().rpartition("Run: ")[2]
        assert command == "pip install --no-deps hf-libero==0.1.6"
        assert command in (ROOT / "README.md").read_text()
        succeed(tmp_path, sys.executable, "-m", "uv", *shlex.split(command), "--python", "env")
    succeed(tmp_path, "python", "-c", USES[extra])
