"""The `verifier-rl` command."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tyro

from verifier_rl.configs.checks import check_choice
from verifier_rl.configs.presets import PRESETS, load_preset
from verifier_rl.experiments import commands
from verifier_rl.experiments.commands import Flat
from verifier_rl.rewards.errors import VerifierError

_NAMES = ("demo", "train", "compare", "report", "audit", "fit", "rank", "progress", "relabel", "bench")


def main(arguments: Sequence[str] | None = None) -> None:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        if name in ("-h", "--help"):
            lines = [f"  {name:10}{getattr(commands, name).__doc__.splitlines()[0]}" for name in _NAMES]
            print("usage: verifier-rl COMMAND [--help]", *lines, f"presets: {', '.join(PRESETS)}", sep="\n")
            return
        check_choice("command", name, _NAMES)
        if name in ("train", "compare"):
            _with_preset(name, rest)
        else:
            tyro.cli(getattr(commands, name), args=rest, prog=f"verifier-rl {name}")
    except (ValueError, OSError, ModuleNotFoundError, VerifierError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("Stopped. The same command resumes a run.", file=sys.stderr)
        sys.exit(130)


def _with_preset(name: str, arguments: list[str]) -> None:
    """The preset gives the flags their types and their defaults."""
    if not arguments or arguments[0].startswith("-"):
        print(f"usage: verifier-rl {name} PRESET [--help]\n{getattr(commands, name).__doc__}")
        print(f"PRESET is a TOML file, or one of: {', '.join(PRESETS)}")
        sys.exit(0 if {"-h", "--help"} & set(arguments) else 2)
    preset, folder = load_preset(arguments[0]), Path("runs", name, Path(arguments[0]).stem)

    def train(config: Any = preset.run, out: Path = folder) -> None:
        commands.train(config, out)

    def compare(
        config: Any = preset.run,
        out: Path = folder,
        arms: tuple[str, ...] = preset.arms,
        seeds: tuple[int, ...] = preset.seeds,
        workers: int | None = None,
        slurm: str | None = None,
    ) -> None:
        commands.compare(config, out, arms, seeds, workers, slurm)

    command: Any = train if name == "train" else compare
    command.__annotations__["config"], command.__doc__ = Flat[type(preset.run)], getattr(commands, name).__doc__  # type: ignore[misc]
    tyro.cli(command, args=arguments[1:], prog=f"verifier-rl {name} {arguments[0]}")


if __name__ == "__main__":
    main()
