"""Find LIBERO's tasks, initial states and assets."""

import importlib.util
import json
import os
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from verifier_rl.configs.checks import check_choice, check_int
from verifier_rl.rewards.errors import needs_extra
from verifier_rl.wrappers.envs.base import Array, choose_renderer
from verifier_rl.wrappers.envs.mujoco_bridge import bridge_robosuite

ASSETS_VARIABLE = "VERIFIER_RL_LIBERO_ASSETS"


@dataclass(frozen=True)
class Task:
    """One of LIBERO's tasks. `init_states` has a flattened simulator state in each row."""

    name: str
    instruction: str
    bddl: Path
    init_states: Array


@cache
def import_libero() -> Any:
    """The `libero.libero` module, imported without its prompt on stdin or its config file in the user's home."""
    choose_renderer()
    with needs_extra("libero"), tempfile.TemporaryDirectory() as folder:
        bridge_robosuite()
        Path(folder, "config.yaml").write_text(json.dumps({}))
        chosen = os.environ.setdefault("LIBERO_CONFIG_PATH", folder)
        try:
            return importlib.import_module("libero.libero")
        finally:
            if chosen == folder:
                del os.environ["LIBERO_CONFIG_PATH"]


def find_task(suite: str, task: int | str) -> Task:
    """By index, by file name, or by its instruction where only one task has it."""
    root = Path(import_libero().__file__).parent
    import torch
    from libero.libero.benchmark import task_maps

    check_choice("suite", suite, task_maps)
    tasks = list(task_maps[suite].values())
    if isinstance(task, str):
        wanted = task.strip().lower()
        check_choice("task", wanted, [text.lower() for entry in tasks for text in (entry.name, entry.language)])
        matches = [index for index, entry in enumerate(tasks) if wanted in (entry.name.lower(), entry.language)]
        if len(matches) > 1:
            raise ValueError(f"Tasks {matches} of {suite} all have the instruction {task!r}. Pass an index.")
        task = matches[0]
    check_int(f"A task of {suite}", task, 0, len(tasks) - 1)
    entry = tasks[task]
    # The file ships inside the libero package, and holds a pickled NumPy array.
    states = torch.load(root / "init_files" / suite / entry.init_states_file, weights_only=False)
    return Task(entry.name, entry.language, root / "bddl_files" / suite / entry.bddl_file, states)


def locate_assets() -> Path:
    """Point LIBERO at the folder that the environment names, or at a download from the Hub."""
    libero = import_libero()
    if not (folder := os.environ.get(ASSETS_VARIABLE)):
        from huggingface_hub import snapshot_download
        from libero.libero.utils.download_utils import HF_ASSETS_REPO_ID

        try:
            folder = snapshot_download(HF_ASSETS_REPO_ID, repo_type="dataset")
        except OSError as error:
            raise RuntimeError(f"LIBERO's assets did not download. Set {ASSETS_VARIABLE} to a local copy.") from error
    path = Path(folder).expanduser().resolve()
    if not (path / "scenes").is_dir():
        raise FileNotFoundError(f"{path} is not a LIBERO assets folder: it has no scenes/. Check {ASSETS_VARIABLE}.")
    libero._assets_path_cache = str(path)  # The `assets` entry of LIBERO's config file is ignored.
    return path
