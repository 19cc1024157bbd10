"""The `verifier-rl` command."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Union

import tyro
from tyro.conf import subcommand

from verifier_rl.configs.checks import check_choice
from verifier_rl.configs.presets import PRESETS, Preset, load_preset
from verifier_rl.experiments import commands
from verifier_rl.experiments.commands import Check, Compare, Train
from verifier_rl.rewards.errors import VerifierError

_PRESET_HELP = f"check, train and compare take a preset: your own TOML file, or one of {', '.join(PRESETS)}."


@dataclass(frozen=True)
class _OnPreset[T]:
    """Holds the choice of a preset, so that tyro's error messages have a name for it."""

    preset: Annotated[T, tyro.conf.arg(name="")]


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command that `arguments` name, which default to this process's. A mistake exits with one line."""
    words = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        subcommands = _subcommands(_presets(words))
        if not words[0].startswith("-"):
            check_choice("command", words[0], subcommands)
        # tyro calls the commands that are functions, and returns those that take a preset.
        command = tyro.cli(_one_of(subcommands), args=words, prog="verifier-rl", description=_PRESET_HELP)
        if command is not None:
            command.preset.run()
    except (ValueError, OSError, ModuleNotFoundError, VerifierError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("Stopped. The same command resumes a run.", file=sys.stderr)
        sys.exit(130)


def _presets(words: Sequence[str]) -> dict[str, Preset]:
    """The built-in presets, and the file that the command line names in place of one."""
    match words:
        case ["check" | "train" | "compare", name, *_] if not name.startswith("-"):
            return {each: load_preset(each) for each in (*PRESETS, name)}
    return {each: load_preset(each) for each in PRESETS}


def _subcommands(presets: Mapping[str, Preset]) -> dict[str, object]:
    """Each command as a type for tyro. Below `check`, `train` and `compare` is a subcommand for each preset."""
    check, train, compare = {}, {}, {}
    for name, preset in presets.items():
        stem = Path(name).stem
        check[name] = _with_defaults(name, Check(preset.run, Path("runs")))
        train[name] = _with_defaults(name, Train(preset.run, Path("runs/train", stem)))
        compare[name] = _with_defaults(name, Compare(preset.run, Path("runs/compare", stem), preset.arms, preset.seeds))
    subcommands = {
        "check": _on_preset("check", check, Check),
        "train": _on_preset("train", train, Train),
        "compare": _on_preset("compare", compare, Compare),
    }
    for function in commands.FUNCTIONS:
        subcommands[function.__name__] = Annotated[object, subcommand(function.__name__, constructor=function)]
    return subcommands


def _on_preset(name: str, presets: Mapping[str, object], command: type) -> object:
    kind = _OnPreset[_one_of(presets)]  # type: ignore[misc, valid-type, unused-ignore]
    return Annotated[kind, subcommand(name, description=command.__doc__)]


def _with_defaults(name: str, command: Check[Any] | Train[Any] | Compare[Any]) -> object:
    """A subcommand whose flags are the fields of the command's kind of run, and whose defaults are its values."""
    description = f"{type(command.config).__doc__} Each flag defaults to the value in {name}."
    kind = type(command)[type(command.config)]  # type: ignore[index]
    return Annotated[kind, subcommand(name, default=command, description=description, prefix_name=False)]


def _one_of(subcommands: Mapping[str, object]) -> Any:
    return Union[*subcommands.values()]


if __name__ == "__main__":
    main()
