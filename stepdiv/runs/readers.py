"""Reads a file, or a Hugging Face data set, as rows of named values."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from stepdiv._extras import optional

LARGEST_CELL = 10_000_000  # characters


class Row(NamedTuple):
    place: str
    """Such as "line 3": where a person would look for it."""
    values: dict[str, Any]
    fault: str | None = None
    from_spreadsheet: bool = False


def column_key(name: str) -> str:
    """Headers match whatever their letter case and spacing."""
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def _text(path: Path) -> str:
    data = path.read_bytes()
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, line {line}: the text is not UTF-8, so its accents would be a guess; "
            'save it as UTF-8 (in a spreadsheet, "CSV UTF-8")'
        ) from None


def _lines(text: str, delimiter: str) -> Iterator[tuple[int, list[str] | csv.Error]]:
    """Each row with the line that it starts on. After a fault, reading goes on at the next line."""
    lines, start = io.StringIO(text, newline=None).readlines(), 0
    while start < len(lines):
        rest = map(lines.__getitem__, range(start, len(lines)))
        # Not being strict, the reader would let an open quote swallow the rows after it.
        reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            cells = next(reader)
        except csv.Error as error:
            yield start + 1, error
            start += 1
        else:
            if any(cell.strip() for cell in cells):
                yield start + 1, cells
            start += reader.line_num


def _find_header(text: str, wanted: Collection[str]) -> tuple[str, int]:
    """The delimiter and line of the fullest early row that names a column of questions."""
    found = []
    for delimiter in ",;\t|":
        for _, (line, cells) in zip(range(20), _lines(text, delimiter), strict=False):
            if isinstance(cells, list) and any(column_key(cell) in wanted for cell in cells):
                found.append((sum(map(bool, cells)), -line, delimiter))
    if not found:
        return ",", 0
    _, line, delimiter = max(found, key=lambda each: each[:2])
    return delimiter, -line


def _delimited(path: Path, wanted: Collection[str]) -> Iterator[Row]:
    text = _text(path)
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_CELL))
    delimiter, first = _find_header(text, wanted)
    header: list[str] = []
    damaged = False  # after a stray quote, a short row may be a piece of a cell
    for line, cells in _lines(text, delimiter):
        place = f"line {line}"
        if line < first:
            continue
        if isinstance(cells, csv.Error):
            damaged = True
            yield Row(place, {}, f"a quote in it is not closed or not doubled ({cells})")
        elif not header:
            header = [cell.strip() for cell in cells]
            if twice := [name for name in header if name and header.count(name) > 1]:
                raise ValueError(f"{path}, {place}: two columns are named {twice[0]!r}")
        elif "".join(cells[len(header) :]).strip() or (damaged and len(cells) < len(header)):
            fault = f"it has {len(cells)} cells and the header {len(header)}"
            yield Row(place, {}, f"{fault}; put quotes around text that holds {delimiter!r}")
        elif [cell.strip() for cell in cells] != header:
            values = {name: x for name, x in zip(header, cells, strict=False) if name}
            yield Row(place, values, from_spreadsheet=True)


def _row(place: str, value: Any) -> Row:
    if isinstance(value, dict):
        return Row(place, value)
    return Row(place, {}, f"it is a {type(value).__name__}, and must be an object of named values")


def _json_lines(text: str) -> Iterator[Row]:
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            if line.strip():
                yield _row(f"line {number}", json.loads(line))
        except json.JSONDecodeError as error:
            yield Row(f"line {number}", {}, f"it is not JSON: {error.msg} at column {error.colno}")


def _json(path: Path, wanted: Collection[str]) -> Iterator[Row]:
    text = _text(path)
    try:
        whole = json.loads(text.strip() or "[]")
    except json.JSONDecodeError as error:
        if path.suffix.lower() == ".json" and error.msg != "Extra data":
            raise ValueError(f"{path} is not JSON: {error}") from None
        return _json_lines(text)
    if isinstance(whole, dict) and not any(column_key(name) in wanted for name in whole):
        lists = [value for value in whole.values() if isinstance(value, list)]
        whole = lists[0] if len(lists) == 1 else whole  # as in {"data": [...]}
    return _numbered(whole) if isinstance(whole, list) else iter([_row("line 1", whole)])


def _numbered(values: Any) -> Iterator[Row]:
    return (_row(f"row {number}", value) for number, value in enumerate(values, 1))


def _data_set(name: str, split: str | None) -> Iterator[Row]:
    repository, _, subset = name.partition(":")
    try:
        splits = optional("datasets", "data").load_dataset(repository, subset or None)
    except Exception as error:  # the hub's clients raise many kinds
        raise ValueError(f"{name} is not a file, and did not load as a data set: {error}") from None
    split = split or ("test" if len(splits) > 1 else next(iter(splits)))
    if split not in splits:
        raise ValueError(f"{name} has the splits {list(splits)}; choose one with --split")
    return _numbered(splits[split])


def read_rows(source: str, wanted: Collection[str], split: str | None = None) -> Iterator[Row]:
    """`wanted` are keys of which a header has at least one, to tell it from a title above it."""
    path = Path(source)
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv", ".txt"):
        return _delimited(path, wanted)
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _json(path, wanted)
    if suffix == ".parquet":
        path.open("rb").close()  # for the usual errors, which name the path
        return _numbered(optional("pyarrow.parquet", "data").read_table(path).to_pylist())
    if path.is_file():
        raise ValueError(f"{path} must end in .csv, .tsv, .json, .jsonl or .parquet")
    return _data_set(source, split)
