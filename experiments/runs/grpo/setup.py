"""Build the policy, the problems and the verifier that a GRPO run's settings name."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from verifier_rl.configs.grpo import GrpoRun
from verifier_rl.experiments.runs.controls import RandomRanker
from verifier_rl.experiments.runs.grpo import sums
from verifier_rl.rewards.answers.extraction import gold_answers
from verifier_rl.rewards.data.tables import TASK_COLUMNS, read_table
from verifier_rl.rewards.groups.completions import GOLD_COLUMNS
from verifier_rl.rewards.protocols import RankingVerifier
from verifier_rl.rewards.storage import cached
from verifier_rl.rewards.verifier import Verifier

Rows = list[dict[str, Any]]

_SUMS_HELD_OUT = 256


def base_policy(config: GrpoRun, shared: Path) -> str:
    """The starting policy's Hub id or folder. A cloned one is kept in `shared`, so that a comparison clones it once."""
    if config.task != "sums":
        return config.model
    from verifier_rl.experiments.runs.grpo.sums_policy import clone_solver

    task = config.sums
    settings = task.steps, task.error_rates, task.updates, task.seed
    return str(cached(shared / "policy", settings, lambda folder: clone_solver(task, folder)))


def problem_sets(config: GrpoRun) -> tuple[Rows, Rows]:
    """The problems for training and those for evaluation, with none in both."""
    if config.task == "sums":
        count = _SUMS_HELD_OUT + config.steps * config.groups * 2
        rng = np.random.default_rng(config.sums.seed + 1)
        drawn = sums.draw_problems(count, config.sums.steps, rng)
        rows = [{"prompt": [{"role": "user", "content": x}], "answer": sums.gold(x)} for x in drawn]
        testing, training = rows[:_SUMS_HELD_OUT], rows[_SUMS_HELD_OUT:]
    else:
        testing, training = _read(config, config.eval_data, "test"), _read(config, config.data, "train")
    held_out = {_wording(row) for row in testing}
    training = [row for row in training if _wording(row) not in held_out]
    if len(training) < config.groups:
        raise ValueError(
            f"{config.data} has {len(training)} problems outside eval_data, and one step needs {config.groups}"
        )
    return training, testing[: config.eval_limit or None]


def build_verifier(
    config: GrpoRun, training: Rows, folder: Path, own: RankingVerifier | None
) -> tuple[RankingVerifier | None, float]:
    """The verifier, or None for the starting checkpoint, and the training steps that its fit's samples would fill."""
    if config.preference == "random":
        return RandomRanker(config.seed), 0
    if config.preference == "oracle":
        return sums.StepChecker(), 0
    settings, count = config.verifier, config.sums.fit_solutions
    if own is not None or not config.reward.weight or settings.model is None:
        return own, 0
    if config.task != "sums" or not count:
        return Verifier.from_config(settings), 0
    from verifier_rl.rewards.backends.fitted.folder import MANIFEST
    from verifier_rl.trainers.fit import fit_verifier

    if not (folder / MANIFEST).exists():
        rng = np.random.default_rng(config.seed)
        tasks = [_wording(training[index]) for index in rng.integers(len(training), size=count)]
        problems = sums.labelled_solutions(config.sums, tasks, rng)
        fit = replace(config.sums.fit, seed=config.seed, device=settings.device, dtype=settings.dtype)
        fit_verifier(problems, settings.model, folder, fit)
    return Verifier.from_config(replace(settings, model=str(folder))), count / (config.groups * config.group_size)


def _read(config: GrpoRun, source: str, split: str) -> Rows:
    records, named = read_table(source, split), config.reward.gold
    columns = {column for record in records for column in record.columns}
    candidates = [named.lower()] if named else GOLD_COLUMNS
    gold = next((name for name in candidates if name in columns), None)
    if gold is None:
        raise ValueError(
            f"{source} has no column {named or ' or '.join(GOLD_COLUMNS)}; it has {', '.join(sorted(columns))}"
        )
    kept = {named or "answer": gold}
    if reference := config.reward.reference:
        kept[reference] = reference.lower()
    rows = []
    for record in records:
        task = record[record.require(TASK_COLUMNS)]
        prompt = (
            task if isinstance(task, list) else [{"role": "user", "content": f"{task}\n\n{config.instruction}".strip()}]
        )
        rows.append({"prompt": prompt, **{name: _as_cell(record.get(column, "")) for name, column in kept.items()}})
    return rows


def _as_cell(value: object) -> str:
    """A data set's column has one type, and a file's may mix numbers, text and lists."""
    if isinstance(value, list):
        return repr(gold_answers(value))
    return value if isinstance(value, str) else "".join(gold_answers(value))


def _wording(row: dict[str, Any]) -> str:
    return "".join(str(row["prompt"][-1]["content"]).split())
