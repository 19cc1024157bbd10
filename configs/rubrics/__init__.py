"""Rubrics: what the verifier is asked to judge."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from verifier_rl.configs.checks import check_choice, check_int

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}


@dataclass(frozen=True)
class Rubric:
    """Guidance that opens every prompt, and named questions that are each asked alone and then averaged.

    Args:
        guidance: What the verifier is told about its job, before it sees the evidence.
        criteria: Each question by its name, which the `criteria` setting can select it by.

    Example:
        ```python
        from verifier_rl import Rubric, Verifier

        rubric = Rubric("You review SQL queries.", {"correct": "Does the query return what was asked for?"})
        verifier = Verifier("Qwen/Qwen3-8B", rubric=rubric)
        ```
    """

    guidance: str
    criteria: Mapping[str, str]

    def __post_init__(self) -> None:
        questions = list(self.criteria.values()) if isinstance(self.criteria, Mapping) else []
        if not questions or not all(isinstance(text, str) and text.strip() for text in [self.guidance, *questions]):
            raise ValueError("A rubric needs `guidance` text and a `criteria` table of name = question")

    def __hash__(self) -> int:
        return hash((self.guidance, *self.criteria.items()))

    def select(self, criteria: int | Sequence[str] | None) -> Rubric:
        """Keep the first few criteria, or the named ones. A string of several words is a question of its own."""
        if criteria is None:
            return self
        if isinstance(criteria, int):
            check_int("criteria", criteria, 1, len(self.criteria))
            criteria = list(self.criteria)[:criteria]
        for name in criteria:
            if len(name.split()) < 2:
                check_choice("criterion", name, self.criteria)
        return replace(self, criteria={name: self.criteria.get(name, name) for name in criteria})


def load_rubric(source: str | Path | Rubric) -> Rubric:
    """A built-in rubric by name, or a TOML file with `guidance` and a `[criteria]` table."""
    if isinstance(source, Rubric):
        return source
    path = Path(source)
    if path.suffix.lower() != ".toml":
        check_choice("rubric", source, BUILT_IN)
        path = BUILT_IN[str(source)]
    try:
        fields = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        return Rubric(fields.get("guidance", ""), fields.get("criteria", {}))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
