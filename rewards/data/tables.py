"""Read rows from JSONL, JSON, CSV, Parquet or a Hub data set, as users really save them."""

import ast
import csv
import io
import json
import math
import re
import tokenize
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from verifier_rl.rewards.errors import needs_extra

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
TASK_COLUMNS = ("problem", "question", "prompt", "task")
MAX_BYTES = 4 * 2**30
_TITLE_LINES = 20
_SWALLOWED_COMMAND = re.compile(
    r"(?<!\\)(?:\\\\)*(\\(?:[abfv][a-z]+|(?:times|text\w*|theta|tan|tfrac|triangle|right\w*|rho|rangle|neq|nabla)\b))"
)
"""LaTeX whose first letter a string literal takes for a control character."""
_BOOLEANS = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "y"), True),
    **dict.fromkeys(("false", "0", "0.0", "no", "n"), False),
}


class Record(dict[str, Any]):
    """One row, with lower-case column names. Empty cells are absent."""

    def __init__(self, cells: object, place: str) -> None:
        if not isinstance(cells, dict):
            raise ValueError(f"{place}: expected named columns, not {cells!r:.60}")
        self.place, self.columns = place, [_column_name(name) for name in cells]
        if len(set(filter(None, self.columns))) < len(list(filter(None, self.columns))):
            raise ValueError(f"{place}: two columns have the same name: {', '.join(cells)}")
        super().__init__(
            (name, cell) for name, cell in zip(self.columns, cells.values(), strict=True) if not _empty(cell)
        )

    def first(self, names: Collection[str]) -> str | None:
        """The first of these columns that has a value, or None."""
        return next((name for name in names if name in self), None)

    def require(self, names: Collection[str]) -> str:
        """The first of these columns that has a value. It is an error if none has."""
        if (name := self.first(names)) is None:
            raise self.error(f"it needs a value in one of the columns {', '.join(names)}; it has {', '.join(self)}")
        return name

    def entries(self, name: str) -> list[Any]:
        """A list, which a CSV cell spells as JSON, or as Python or NumPy print it."""
        value = self[name]
        if isinstance(value, str):
            if command := _SWALLOWED_COMMAND.search(value):
                raise self.error(f"in the list {name}, {command[1]} would be read as an escape. Double the backslash.")
            value = _parse_list(value.strip())
        if not isinstance(value, list):
            raise self.error(f"{name} must be a list, not {value!r:.60}")
        return value

    def boolean(self, value: object) -> bool:
        """Reads a cell as true or false, in any of its usual spellings."""
        if (flag := _BOOLEANS.get(str(value).strip().lower())) is None:
            raise self.error(f"{value!r:.60} is neither true nor false")
        return flag

    def error(self, cause: str) -> ValueError:
        """An error to raise, which names this row's place in its file."""
        return ValueError(f"{self.place}: {cause}")


def read_table(source: str | Path, split: str = "train") -> list[Record]:
    """A file, or whatever else `datasets` loads. `name:split` picks a split of the latter."""
    path = Path(source)
    if path.suffix.lower() not in SUFFIXES:
        if path.is_file():
            raise ValueError(f"{path}: cannot read this type of file. Tables are {', '.join(SUFFIXES)}.")
        rows = _dataset_rows(str(source), split)
    elif path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than the limit of 4 GiB")
    else:
        rows = _file_rows(path)
    if not (records := [record for record in rows if record]):
        raise ValueError(f"{source} holds no rows")
    return records


def _dataset_rows(source: str, split: str) -> Iterator[Record]:
    with needs_extra("grpo"):
        import datasets

    name, _, chosen = source.partition(":")
    saved = Path(name, "dataset_info.json").exists() or Path(name, "dataset_dict.json").exists()
    try:
        data = datasets.load_from_disk(name) if saved else datasets.load_dataset(name, split=chosen or split)
    except (OSError, ValueError) as error:
        raise ValueError(f"{source} is neither a file nor a data set that loads: {error}") from error
    for number, row in enumerate(data[chosen or split] if isinstance(data, dict) else data, 1):
        yield Record(row, f"{source}, row {number}")


def _file_rows(path: Path) -> Iterator[Record]:
    suffix = path.suffix.lower()
    try:
        if suffix == ".parquet":
            import pyarrow.parquet

            rows = pyarrow.parquet.read_table(path).to_pylist()
        else:
            text = path.read_text(encoding="utf-8-sig")
            whole = text.lstrip().startswith("[") and suffix not in (".csv", ".tsv")
            rows = json.loads(text) if whole else None
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8. ({error})") from error
    except ValueError as error:
        raise ValueError(f"{path} cannot be read: {error}") from error
    if rows is not None:
        return (Record(row, f"{path}, row {number}") for number, row in enumerate(rows, 1))
    return _csv_rows(path, text) if suffix in (".csv", ".tsv") else _json_rows(path, text)


def _json_rows(path: Path, text: str) -> Iterator[Record]:
    """Objects one after another, each on one line or on several."""
    decoder, position, line = json.JSONDecoder(), 0, 1
    while True:
        start = json.decoder.WHITESPACE.match(text, position).end()  # type: ignore[attr-defined]
        if start == len(text):
            return
        line += text.count("\n", position, start)
        try:
            row, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}, line {error.lineno}: not JSON: {error.msg}") from error
        if rows := _pandas_rows(row):
            yield from (Record(each, f"{path}, row {number}") for number, each in enumerate(rows, 1))
        else:
            yield Record(row, f"{path}, line {line}")
        line += text.count("\n", start, position)


def _pandas_rows(table: object) -> list[dict[str, Any]]:
    """The rows of an object that is a whole table, in any of the orientations of `to_json`. A row has none."""
    if not isinstance(table, dict):
        return []
    if table.keys() - {"index"} == {"columns", "data"}:
        return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    if table.keys() == {"schema", "data"}:
        return list(table["data"])
    if not all(isinstance(value, dict) for value in table.values()):
        return []
    if set(map(_column_name, table)).isdisjoint(TASK_COLUMNS):
        return list(table.values())
    labels = dict.fromkeys(label for column in table.values() for label in column)
    return [{name: column.get(label) for name, column in table.items()} for label in labels]


def _parse_list(cell: str) -> object:
    """The cell's list, or the cell if it is none. NumPy prints no commas, and Python would join its strings."""
    with suppress(ValueError):
        return json.loads(cell)
    with suppress(ValueError, SyntaxError, tokenize.TokenError):
        tokens = [
            token.string for token in tokenize.generate_tokens(io.StringIO(cell).readline) if token.string.strip()
        ]
        if "..." not in tokens:  # NumPy has left entries out.
            return ast.literal_eval(
                cell if {",", "{", "-"} & set(tokens) else f"{tokens[0]}{','.join(tokens[1:-1])}{tokens[-1]}"
            )
    return cell


def _csv_rows(path: Path, text: str) -> Iterator[Record]:
    """The header is the first line that names a task column, and the separator is the one that shows it."""
    csv.field_size_limit(2**31 - 1)
    lines = text.split("\n", _TITLE_LINES)
    for skipped, line in enumerate(lines[:_TITLE_LINES]):
        for separator in ",;\t|":
            header = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if sum(map(bool, header)) > 1 and set(map(_column_name, header)) & set(TASK_COLUMNS):
                return _csv_body(path, "\n".join(lines[skipped + 1 :]), header, separator, skipped + 1)
    raise ValueError(f"{path} has no header line that names one of the columns {', '.join(TASK_COLUMNS)}")


def _csv_body(path: Path, text: str, header: list[str], separator: str, line: int) -> Iterator[Record]:
    names = [name or f"unnamed {index}" for index, name in enumerate(header)]
    if len(set(names)) < len(names):
        raise ValueError(f"{path}, line {line}: two columns have the same name")
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            place = f"{path}, line {line + reader.line_num}"
            if any(cell.strip() for cell in cells[len(names) :]):
                raise ValueError(
                    f"{place}: {len(cells)} cells under {len(names)} columns. Quote text that holds {separator!r}."
                )
            if cells != header:
                yield Record(dict(zip(names, cells, strict=False)), place)
    except csv.Error as error:
        raise ValueError(f"{path}, line {line + reader.line_num}: broken quoting: {error}") from error


def _column_name(name: str) -> str:
    return "_".join(str(name).lower().replace("-", " ").split())


def _empty(cell: object) -> bool:
    return (
        cell is None or (isinstance(cell, str) and not cell.strip()) or (isinstance(cell, float) and math.isnan(cell))
    )
