"""Named runs, read from TOML."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args, get_origin

from verifier_rl.configs.checks import check_choice
from verifier_rl.configs.fit import PIXELS
from verifier_rl.configs.grpo import GrpoRun
from verifier_rl.configs.robot import RobotRun

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Run = RobotRun | GrpoRun

PRESETS = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}
_KINDS: dict[str, Run] = {"robot": RobotRun(), "grpo": GrpoRun()}
_ARMS: dict[type, dict[str, dict[str, object]]] = {
    RobotRun: {
        "sparse": {"reward": "sparse"},
        "verifier": {},
        "frozen": {"refit": False},
        "pixels": {"verifier": {"model": PIXELS}},
        "dense": {"reward": "dense"},
        "demos": {"reward": "sparse", "demos": True},
        "verifier+demos": {"demos": True},
        "paper": {"form": "paper"},
        "potential": {"form": "potential"},
        "clock": {"reward": "clock"},
        "oracle": {"reward": "oracle"},
    },
    GrpoRun: {
        "sparse": {"reward": {"weight": 0.0}},
        "verifier": {},
        "random": {"preference": "random"},
        "oracle": {"preference": "oracle"},
    },
}


@dataclass(frozen=True)
class Preset:
    """A run's settings, with the arms and seeds that `compare` takes by default."""

    run: Run
    arms: tuple[str, ...] = ("sparse", "verifier")
    seeds: tuple[int, ...] = (0, 1, 2)


def load_preset(name: str) -> Preset:
    """A built-in preset, or your own TOML file.

    `kind` is robot or grpo, `arms` and `seeds` are the defaults of `compare`, and the other keys are the run's fields.
    """
    path = Path(name)
    if path.suffix.lower() != ".toml":
        check_choice("preset", name, PRESETS)
        path = PRESETS[name]
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        kind = values.pop("kind", None)
        check_choice("kind", kind, _KINDS)
        comparison = {key: tuple(values.pop(key)) for key in ("arms", "seeds") if key in values}
        return Preset(override(_KINDS[kind], values), **comparison)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from error


def arm_of(run: Run, arm: str, seed: int) -> Run:
    """The run with only its reward and its seed changed, and for a robot's sparse arm its budget."""
    arms = _ARMS[type(run)]
    check_choice("arm", arm, arms)
    if isinstance(run, RobotRun) and arm == "sparse":
        run = replace(run, steps=run.steps * run.sparse_budget, evaluations=run.evaluations * run.sparse_budget)
    if isinstance(run, RobotRun) and arm == "pixels" and not run.fit_rollouts:
        raise ValueError("The pixels arm needs fit_rollouts, to fit its head on")
    return override(run, arms[arm] | {"seed": seed})


def override[T: DataclassInstance](config: T, values: Mapping[str, object]) -> T:
    """A copy with other values. A table changes only the fields that it names."""
    types = {field.name: field.type for field in fields(config)}
    changes = {}
    for name, value in values.items():
        check_choice("setting", name, types)
        old = getattr(config, name)
        if is_dataclass(old) and not isinstance(old, type):
            if not isinstance(value, dict):
                raise ValueError(f"{name} must be a table of settings, not {value!r}")
            value = override(old, value)
        elif get_origin(types[name]) is Literal:
            check_choice(name, value, get_args(types[name]))
        elif isinstance(old, bool) and not isinstance(value, bool):
            raise ValueError(f"{name} must be true or false, not {value!r}")
        changes[name] = tuple(value) if isinstance(value, list) else value
    return replace(config, **changes)
