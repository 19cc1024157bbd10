"""Write files so that a kill leaves the old one or the new one, and check the versions of stored ones."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from verifier_rl.rewards.scoring.evidence import digest


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        if partial.is_dir():
            shutil.rmtree(partial)
        else:
            partial.unlink(missing_ok=True)


def cached(path: Path, settings: object, make: Callable[[Path], object]) -> Path:
    """`path` with a hash of the settings in its name. Of several processes that find it missing, one makes it."""
    from filelock import FileLock

    path = path.with_stem(f"{path.stem}-{digest((repr(settings),)) % 16**8:08x}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        if not path.exists():
            make(path)
    return path


def write_json(path: Path, value: object) -> None:
    """Writes the value as JSON, whole or not at all. NaN and infinity are refused."""
    with replacing(path) as partial:
        partial.write_text(json.dumps(value, indent=1, allow_nan=False, default=str) + "\n", encoding="utf-8")


def read_json(path: Path, version: int, *, oldest: int | None = None) -> dict[str, Any]:
    """Reads a JSON object, whose `format_version` must be `version`, or from `oldest` up to it."""
    try:
        stored: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    if stored.get("format_version") not in range(oldest or version, version):
        check_version(path, stored.get("format_version"), version)
    return stored


def check_version(source: object, found: object, known: int) -> None:
    """Refuses a file whose format version is not the known one."""
    if found != known:
        raise ValueError(f"{source} has format version {found}, and this verifier-rl writes version {known}")
